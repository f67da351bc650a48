"""One call of a region, taken apart into its tensors, its `transformer_options` and all the rest."""

import functools
import inspect
import math
from collections.abc import Collection, Sequence
from itertools import compress
from operator import attrgetter
from types import FunctionType, NoneType
from typing import Any, NamedTuple

import torch

from ...contract import Uncompilable
from ...contract.carry import WINDOW, find_carry
from ...contract.chunk_state import ChunkState
from ...contract.values import OPTIONS_SLOT, PLAIN_TENSORS, Spec, decode, encode_call, parts_of
from .. import host

_OPTIONS = "transformer_options"
CUDA_ALIGNMENT = 16
_MOST_VECTORS = 32
"""More rows are tokens, and not one vector or timestep for each sample."""
_LONGEST_NOTE = 64
"""Of the whole numbers that a model may keep on the host beside a call on a GPU, such as its step or its lengths."""
_traits = attrgetter("shape", "dtype", "__class__", "device")


@functools.cache
def parameter_names(cls: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(cls.forward).parameters)[1:]


class Form:
    """What calls of one kind have in common. They share one object, which is quick to look up."""

    def __init__(self, spec: Spec, *traits: tuple[torch.Size, torch.dtype, type, torch.device]) -> None:
        self.spec, self.layout = spec, tuple(each[:2] for each in traits)
        dtypes = [dtype for _, dtype in self.layout]
        if not any(dtype.is_floating_point for dtype in dtypes):
            raise Uncompilable("it takes no floating-point tensor")
        _, self.dtype, _, self.device = next(each for each in traits if each[1].is_floating_point)
        self.has_host_inputs = any(device != self.device for *_, device in traits)
        for shape, dtype, cls, device in traits:
            if cls not in PLAIN_TENSORS:
                raise Uncompilable(f"it is given a {cls.__name__}")
            is_note = device.type == "cpu" and not dtype.is_floating_point and math.prod(shape) <= _LONGEST_NOTE
            if (device != self.device and not is_note) or 0 in shape:
                raise Uncompilable("one of its inputs is empty or on another device")
        # With a vector per sample, as in a time embedding, reading the weights is all the work.
        floats = [shape for shape, dtype in self.layout if dtype.is_floating_point]
        self.is_light = all(len(shape) <= 2 and math.prod(shape[:1]) <= _MOST_VECTORS for shape in floats)
        self.sizes = "×".join(map(str, next(shape for shape, dtype in self.layout if dtype == self.dtype)))
        self.has_bool_mask = torch.bool in dtypes
        self.lengths = {part[1] for part in parts_of(spec) if part[0] == "length"}
        """The positions of the tensors that stand for whole numbers."""
        self.of_either_format = [at for at, (shape, _) in enumerate(self.layout) if _fits_either_format(shape)]
        """The positions of images that count as contiguous with their channels last too."""
        self.guards: Any = None
        """On the tensors of the latest call that was looked up."""


def _fits_either_format(shape: torch.Size) -> bool:
    return len(shape) in (4, 5) and 1 in (shape[1], math.prod(shape[2:]))


_form = functools.lru_cache(maxsize=1024)(Form)


class _Outline(NamedTuple):
    """What the types of a call's arguments tell. Positions count the keyword arguments after the others."""

    options_at: int | None
    is_tensor: tuple[bool, ...]
    spec: Spec | None
    """Known if there is nothing but tensors, None and the options, as in most calls. The tensors must be distinct."""


@functools.lru_cache(maxsize=1024)
def _outline(cls: type, kinds: tuple[type, ...], keywords: tuple[str, ...]) -> _Outline:
    count = len(kinds) - len(keywords)
    positions = {name: at for at, name in (*enumerate(parameter_names(cls)[:count]), *enumerate(keywords, count))}
    options_at = positions.get(_OPTIONS)
    if options_at is not None and not issubclass(kinds[options_at], dict):
        options_at = None
    is_tensor = tuple(kind is torch.Tensor for kind in kinds)
    if any(kind not in (torch.Tensor, NoneType) for at, kind in enumerate(kinds) if at != options_at):
        return _Outline(options_at, is_tensor, None)
    stand_ins = [torch.empty(0) if each else None for each in is_tensor]
    return _Outline(options_at, is_tensor, _encode_call(stand_ins, keywords, options_at, None)[0])


def _encode_call(
    arguments: list[Any], keywords: Collection[str], options_at: int | None, options: object
) -> tuple[Spec, list[torch.Tensor]]:
    values = [OPTIONS_SLOT if at == options_at else value for at, value in enumerate(arguments)]
    count = len(values) - len(keywords)
    return encode_call((tuple(values[:count]), dict(zip(keywords, values[count:], strict=True))), options)


def _enclosed_options(arguments: list[Any]) -> dict[str, Any] | None:
    """Some blocks get them only within a closure that does their attention."""
    for function in arguments:
        if type(function) is FunctionType and _OPTIONS in function.__code__.co_freevars:
            options = inspect.getclosurevars(function).nonlocals[_OPTIONS]
            return options if isinstance(options, dict) else None
    return None


class Call:
    __slots__ = (
        "_carry",
        "_state",
        "device",
        "dtype",
        "form",
        "layout",
        "opaque_attention",
        "options",
        "spec",
        "tensors",
    )

    def __init__(
        self,
        cls: type,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        likely: Form | None = None,
        state: ChunkState | None = None,
    ) -> None:
        """`likely` is the form of the same block's last call, which is quicker to confirm than to look up."""
        self._state, kwargs = state, state.as_argument(kwargs) if state else kwargs
        arguments = [*args, *kwargs.values()]
        options_at, is_tensor, spec = _outline(cls, tuple(map(type, arguments)), tuple(kwargs))
        self.options: dict[str, Any] | None = None if options_at is None else arguments[options_at]
        self.tensors: list[torch.Tensor] = list(compress(arguments, is_tensor))
        self._carry: tuple[int, list[Any], list[int]] | None = None
        if spec is None or len(set(map(id, self.tensors))) < len(self.tensors):
            if (position := find_carry(arguments)) is not None:
                slots, cursor = arguments[position : position + 2]
                self._carry = position, slots, cursor
                arguments[position : position + 2] = slots[cursor[0] : cursor[0] + WINDOW], [0]
            if self.options is None:
                self.options = _enclosed_options(arguments)
            spec, self.tensors = _encode_call(arguments, kwargs, options_at, self.options)
        if (form := likely) is None or form.spec != spec or not form.guards.check(*self.tensors):
            form = _form(spec, *map(_traits, self.tensors))
            form.guards = host.tensor_guards(self.tensors)
        self.form = form
        self.spec, self.layout, self.dtype, self.device = form.spec, form.layout, form.dtype, form.device
        self.opaque_attention = host.attention_is_special(self.options, form.has_bool_mask)

    @property
    def starts_video(self) -> bool:
        """Whether it carries frames between chunks, and has not got as many yet as the later chunks will have."""
        if self._carry is None:
            return False
        carried = self._carry[1][self._carry[2][0]]
        return not isinstance(carried, torch.Tensor) or (carried.ndim == 5 and carried.shape[2] == 1)

    def tensors_on_device(self) -> list[torch.Tensor]:
        if not (self.form.has_host_inputs or self.form.of_either_format):
            return self.tensors
        tensors = [tensor.to(self.device, non_blocking=True) for tensor in self.tensors]
        for at in self.with_ambiguous_strides(tensors):
            tensors[at] = tensors[at].reshape(-1).view(tensors[at].shape)
        return tensors

    def with_ambiguous_strides(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """The places of those that pass for contiguous, yet make a convolution give another layout than expected."""
        return [at for at in self.form.of_either_format if tensors[at].stride(1) == 1]

    def arguments(self, tensors: Sequence[torch.Tensor], options: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call with other tensors."""
        args, kwargs = decode(self.spec, tensors, options)
        return args, kwargs

    def outcome(self, returned: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What an artifact would give, after eager has returned this for what `arguments` made."""
        if self._carry is None:
            return returned
        window, cursor = [*args, *kwargs.values()][self._carry[0] :][:2]
        return returned, window, cursor[0]

    def settle(self, outcome: Any) -> Any:
        """Store what the block carries to its next call, and give what it returns."""
        if self._state is not None:
            self._state.write(outcome[1])
            return outcome[0]
        if self._carry is None:
            return outcome
        (_, slots, cursor), (returned, window, advance) = self._carry, outcome
        slots[cursor[0] : cursor[0] + len(window)] = window
        cursor[0] += advance
        return returned

    def input_names(self, cls: type) -> list[str]:
        """For each tensor, the parameter through which it came."""
        names = ["input"] * len(self.tensors)
        positional, keywords = self.spec[1][1:], self.spec[2][1:]
        for name, spec in reversed([*zip(parameter_names(cls), positional, strict=False), *keywords]):
            for _, index in (part for part in parts_of(spec) if part[0] in ("tensor", "length")):
                names[index] = "input" if name in ("args", "kwargs") else name
        return names


def as_program_inputs(tensors: Sequence[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
    """Artifacts check nothing: a wrong stride would give a wrong result. `weights` must be contiguous."""
    return aligned([*map(torch.Tensor.contiguous, tensors), *weights])


def aligned(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    if inputs[0].is_cpu or not math.gcd(*map(torch.Tensor.data_ptr, inputs)) % CUDA_ALIGNMENT:
        return inputs
    return [tensor.clone() if tensor.data_ptr() % CUDA_ALIGNMENT else tensor for tensor in inputs]
