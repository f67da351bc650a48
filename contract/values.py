"""Arguments and attributes as specs: nested tuples that are hashable, survive JSON, and hold no tensor data."""

import dataclasses
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import torch

from . import Uncompilable

Spec = Sequence[Any]

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class OptionsSlot:
    """Stands where `transformer_options` was passed, since that has guards of its own."""


OPTIONS_SLOT = OptionsSlot()
OPAQUE: Spec = ("opaque",)

RULER = torch.uint8
"""The dtype of a vector that stands for one entry of a `torch.Size` argument, which can then vary as sizes do."""

_SCALARS = {type(None), bool, int, float, str}
_TEXT = {str}
_SEQUENCES = {"tuple": tuple, "list": list, "Size": torch.Size}
_WORKER_CAN_IMPORT = ("comfy", "torch")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def resolve(module: str, qualname: str) -> Any:
    """The object of that name. Requests can come from a stranger's reproducer, so other packages are refused."""
    if module.partition(".")[0] not in _WORKER_CAN_IMPORT:
        raise Uncompilable(f"{qualname} comes from {module}, outside ComfyUI")
    found = importlib.import_module(module)
    for name in qualname.split("."):
        found = getattr(found, name)
    return found


def reference(target: Any) -> tuple[str, str]:
    """The name under which the worker finds the same class or function."""
    module = getattr(target, "__module__", None) or ""
    for name in (getattr(target, "__qualname__", ""), getattr(target, "__name__", "")):
        try:
            if module in sys.modules and resolve(module, name) is target:
                return module, name
        except (AttributeError, Uncompilable):
            continue
    raise Uncompilable(f"{getattr(target, '__qualname__', type(target).__name__)} is not a type that Kiln knows")


def encode(value: Any, tensors: list[torch.Tensor] | None = None) -> Spec:
    """Describe `value`. Its tensors are appended to `tensors`, once each, and are refused when that is None."""
    kind = type(value)
    if kind in _SCALARS:
        # The type's name keeps 1, 1.0 and True apart.
        return (kind.__name__, value)
    if value is OPTIONS_SLOT:
        return ("options",)
    if kind is tuple or kind is list:
        return (kind.__name__, *[encode(item, tensors) for item in value])
    if kind is dict and set(map(type, value)) <= _TEXT:
        return ("dict", *[(name, encode(item, tensors)) for name, item in value.items()])
    if tensors is not None and isinstance(value, torch.Tensor):
        for index, known in enumerate(tensors):
            if known is value:
                return ("tensor", index)
        tensors.append(value)
        return ("tensor", len(tensors) - 1)
    if kind is torch.Size and tensors:
        first = len(tensors)
        tensors.extend([torch.empty(length, dtype=RULER, device=tensors[0].device) for length in value])
        return ("Size", *[("length", index) for index in range(first, len(tensors))])
    if kind is torch.Size:
        return ("Size", *map(encode, value))
    if kind is torch.dtype:
        return ("dtype", dtype_name(value))
    if kind is torch.device:
        return ("device", value.type)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return ("namedtuple", reference(kind), encode(tuple(value), tensors))
    if dataclasses.is_dataclass(kind):
        return ("dataclass", reference(kind), encode(vars(value), tensors))
    return ("reference", reference(value))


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
    if tag == "dataclass":
        instance = object.__new__(resolve(*spec[1]))
        vars(instance).update(decode(spec[2], tensors, options))
        return instance
    if tag == "reference":
        return resolve(*spec[1])
    return spec[1]


def frozen(spec: Any) -> Any:
    """A spec that came back from JSON, comparable with a fresh one."""
    return tuple(map(frozen, spec)) if isinstance(spec, (list, tuple)) else spec
