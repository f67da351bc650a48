"""Arguments and attributes as specs: nested tuples that are hashable, survive JSON, and hold no tensor data."""

import dataclasses
import enum
import importlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from . import Uncompilable
from .objects import closure_of, inner_code, is_plain_class, make_closure, state_of
from .packs import MODEL_PACKAGES, blame, is_pack_module, local_name, shared_name
from .sizes import Condition, evaluate

Spec = Sequence[Any]

Formula = Callable[[torch.SymInt], Condition]

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class OptionsSlot:
    """Stands where `transformer_options` was passed, since that has guards of its own."""


OPTIONS_SLOT = OptionsSlot()
OPAQUE: Spec = ("opaque",)

RULER = torch.uint8
"""The dtype of a vector that stands for one entry of a `torch.Size` argument, which can then vary as sizes do."""
NUMBER = torch.int8
"""The same for a whole number among a call's arguments, such as where the text ends in a sequence."""
_NUMBERS = range(2, 1 << 24)
"""Compilers fix a size of 0 or 1 whatever they are told, and a larger number is no size."""

_SCALARS = {type(None), bool, int, float, str}
_TEXT = {str}
_SEQUENCES = {"tuple": tuple, "list": list, "Size": torch.Size}
_WORKER_CAN_IMPORT = (*MODEL_PACKAGES, "torch")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def resolve(module: str, qualname: str) -> Any:
    """The object of that name. Requests can come from a stranger's reproducer, so other packages are refused.

    Of an installed node pack, only the classes of modules are given.
    """
    is_from_pack = is_pack_module(module)
    if not (is_from_pack or module.partition(".")[0] in _WORKER_CAN_IMPORT):
        raise Uncompilable(f"{qualname} comes from {module}, outside ComfyUI")
    found: Any = importlib.import_module(local_name(module))
    for name in qualname.split("."):
        found = getattr(found, name)
    if is_from_pack and not (isinstance(found, type) and issubclass(found, torch.nn.Module)):
        raise Uncompilable(f"{qualname} comes from another pack, and is no module")
    return found


def reference(target: Any) -> tuple[str, str]:
    """The name under which the worker finds the same class or function."""
    module = getattr(target, "__module__", None) or ""
    for name in (getattr(target, "__qualname__", ""), getattr(target, "__name__", "")):
        try:
            if module in sys.modules and resolve(shared_name(module), name) is target:
                return shared_name(module), name
        except (AttributeError, Uncompilable):
            continue
    name = getattr(target, "__qualname__", type(target).__name__)
    raise Uncompilable(f"{name} is not a type that Kiln knows{blame(target)}")


class _Encoder:
    def __init__(
        self,
        tensors: list[torch.Tensor] | None,
        options: object,
        *,
        is_call: bool = False,
        formula: Formula | None = None,
    ) -> None:
        self._tensors, self._is_call, self._formula = tensors, is_call, formula
        self._options = OPTIONS_SLOT if options is None else options

    def encode(self, value: Any) -> Spec:
        kind = type(value)
        if kind is int and self._is_call and value in _NUMBERS:
            return self._length(value, NUMBER)
        if kind in _SCALARS:
            # The type's name keeps 1, 1.0 and True apart.
            return (kind.__name__, value)
        if value is OPTIONS_SLOT or value is self._options:
            return ("options",)
        if kind is tuple or kind is list:
            return (kind.__name__, *map(self.encode, value))
        if kind is dict and set(map(type, value)) <= _TEXT:
            return ("dict", *[(name, self.encode(item)) for name, item in value.items()])
        if self._tensors is not None and isinstance(value, torch.Tensor):
            for index, known in enumerate(self._tensors):
                if known is value:
                    return ("tensor", index)
            self._tensors.append(value)
            return ("tensor", len(self._tensors) - 1)
        if kind is torch.Size and self._tensors:
            return ("Size", *[self._length(length, RULER) for length in value])
        if kind is torch.Size:
            return ("Size", *[("int", length) for length in value])
        return self._encode_rare(kind, value)

    def _encode_rare(self, kind: Any, value: Any) -> Spec:
        if kind is torch.dtype:
            return ("dtype", dtype_name(value))
        if kind is torch.device:
            return ("device", value.type)
        if kind is torch.SymInt and self._formula is not None:
            return ("formula", self._formula(value))
        if kind is slice:
            return ("slice", *map(self.encode, (value.start, value.stop, value.step)))
        if isinstance(value, enum.Enum):
            return ("member", reference(kind), value.name)
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return ("namedtuple", reference(kind), self.encode(tuple(value)))
        if dataclasses.is_dataclass(kind):
            return ("dataclass", reference(kind), self.encode(state_of(value)))
        if is_plain_class(kind):
            return ("object", reference(kind), self.encode(state_of(value)))
        if kind is types.FunctionType and ".<locals>." in value.__qualname__:
            return self._encode_closure(value)
        if kind is types.FunctionType and value.__qualname__ == "<lambda>":
            return _encode_table_entry(value)
        return ("reference", reference(value))

    def _encode_closure(self, function: types.FunctionType) -> Spec:
        maker = function.__module__, function.__qualname__.partition(".<locals>.")[0]
        try:
            number = inner_code(resolve(*maker)).index(function.__code__)
            return ("closure", maker, number, self.encode(closure_of(function)))
        except (AttributeError, ValueError) as error:
            raise Uncompilable(f"{function.__qualname__} is not a function that Kiln knows") from error

    def _length(self, length: int, dtype: torch.dtype) -> Spec:
        assert self._tensors is not None
        device = self._tensors[0].device if self._tensors else None
        self._tensors.append(torch.empty(length, dtype=dtype, device=device))
        return ("length", len(self._tensors) - 1)


def _encode_table_entry(function: types.FunctionType) -> Spec:
    """Encoders take their activations from tables of lambdas. No guard can name one, so its spec holds its code."""
    module, code = function.__module__, function.__code__
    tables = function.__globals__.items() if module.partition(".")[0] in MODEL_PACKAGES else ()
    for name, table in tables:
        for key, value in table.items() if type(table) is dict else ():
            if value is function and type(key) is str:
                return ("entry", (module, name), key, repr((code.co_code, code.co_consts, code.co_names)))
    raise Uncompilable(f"a lambda is not a function that Kiln knows{blame(function)}")


def encode(
    value: Any, tensors: list[torch.Tensor] | None = None, options: object = None, formula: Formula | None = None
) -> Spec:
    """Describe `value`. Its tensors are appended to `tensors`, once each, and are refused when that is None.

    Wherever the object `options` is met, it stands for the call's `transformer_options`. In a trace, `formula`
    tells how a number that varies follows from the sizes of the first tensors.
    """
    return _Encoder(tensors, options, formula=formula).encode(value)


def encode_call(arguments: Any, options: object) -> tuple[Spec, list[torch.Tensor]]:
    """As `encode`, but whole numbers become the lengths of further tensors, so that they can vary as sizes do."""
    tensors: list[torch.Tensor] = []
    spec = _Encoder(tensors, options, is_call=True).encode(arguments)
    if tensors and tensors[0].dtype is NUMBER:  # A number came before any tensor that could have named the device.
        device = next((tensor.device for tensor in tensors if tensor.is_floating_point()), None)
        tensors = [tensor.to(device) if tensor.dtype in (NUMBER, RULER) else tensor for tensor in tensors]
    return spec, tensors


def encode_or_opaque(value: Any) -> Spec:
    try:
        return encode(value)
    except (Uncompilable, RecursionError):
        return OPAQUE


def decode(spec: Spec, tensors: Sequence[torch.Tensor] = (), options: Any = None) -> Any:
    tag = spec[0]
    if tag == "tensor":
        return tensors[spec[1]]
    if tag == "length":
        return tensors[spec[1]].shape[0]
    if tag == "dimension":
        return tensors[spec[1]].shape[spec[2]]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([decode(item, tensors, options) for item in spec[1:]])
    if tag == "dict":
        return {name: decode(item, tensors, options) for name, item in spec[1:]}
    if tag == "options":
        return options
    if tag == "dtype":
        return getattr(torch, spec[1])
    if tag == "device":
        return torch.device(spec[1])
    if tag == "namedtuple":
        return tuple.__new__(resolve(*spec[1]), decode(spec[2], tensors, options))
    if tag in ("dataclass", "object"):
        instance = object.__new__(resolve(*spec[1]))
        for name, value in decode(spec[2], tensors, options).items():
            object.__setattr__(instance, name, value)
        return instance
    if tag == "closure":
        return make_closure(resolve(*spec[1]), spec[2], *decode(spec[3], tensors, options))
    if tag == "formula":
        return evaluate(spec[1], [tensor.shape for tensor in tensors])
    if tag == "slice":
        return slice(*[decode(item, tensors, options) for item in spec[1:]])
    if tag in ("member", "entry"):
        return resolve(*spec[1])[spec[2]]
    if tag == "reference":
        return resolve(*spec[1])
    return spec[1]


def parts_of(spec: Spec) -> Iterator[Spec]:
    """The spec itself and every spec within it."""
    yield spec
    if spec[0] == "dict":
        inner = [item for _, item in spec[1:]]
    elif spec[0] in ("namedtuple", "dataclass", "object", "closure"):
        inner = [spec[-1]]
    else:
        inner = list(spec[1:]) if spec[0] in (*_SEQUENCES, "slice") else []
    for item in inner:
        yield from parts_of(item)


def frozen(spec: Any) -> Any:
    """A spec that came back from JSON, comparable with a fresh one."""
    return tuple(map(frozen, spec)) if isinstance(spec, (list, tuple)) else spec
