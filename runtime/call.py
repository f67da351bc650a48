"""One call of a region, taken apart into its tensors, its `transformer_options` and all the rest."""

import functools
import inspect
import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch

from ..contract import Uncompilable
from ..contract.carry import WINDOW, find_carry, with_carry
from ..contract.values import OPTIONS_SLOT, PLAIN_TENSORS, decode, encode
from . import host

_OPTIONS = "transformer_options"
_CUDA_ALIGNMENT = 16
_shape_and_dtype = attrgetter("shape", "dtype")
_home = attrgetter("__class__", "device")


@functools.cache
def parameter_names(cls: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(cls.forward).parameters)[1:]


@functools.lru_cache(maxsize=1024)
def _inspect(
    layout: tuple[tuple[torch.Size, torch.dtype], ...], *homes: tuple[type, torch.device]
) -> tuple[torch.dtype, torch.device, bool, bool]:
    """The dtype and device that the call computes with, whether it is light, and whether it has a boolean mask."""
    dtype = next((dtype for _, dtype in layout if dtype.is_floating_point), None)
    if dtype is None:
        raise Uncompilable("it takes no floating-point tensor")
    device = homes[0][1]
    for (shape, _), (cls, place) in zip(layout, homes, strict=True):
        if cls not in PLAIN_TENSORS:
            raise Uncompilable(f"it is given a {cls.__name__}")
        if place != device or 0 in shape:
            raise Uncompilable("one of its inputs is empty or on another device")
    # With a vector per sample, as in a time embedding, reading the weights is all the work.
    is_light = all(len(shape) <= 2 for shape, _ in layout)
    return dtype, device, is_light, any(dtype == torch.bool for _, dtype in layout)


class Call:
    __slots__ = ("_carry", "device", "dtype", "is_light", "layout", "opaque_attention", "options", "spec", "tensors")

    def __init__(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.options: dict[str, Any] | None = None
        names = parameter_names(cls)
        if isinstance(kwargs.get(_OPTIONS), dict):
            self.options, kwargs = kwargs[_OPTIONS], {**kwargs, _OPTIONS: OPTIONS_SLOT}
        elif _OPTIONS in names[: len(args)] and isinstance(args[place := names.index(_OPTIONS)], dict):
            self.options, args = args[place], (*args[:place], OPTIONS_SLOT, *args[place + 1 :])
        self._carry: tuple[int, list[Any], list[int]] | None = None
        arguments = [*args, *kwargs.values()]
        if list in map(type, arguments) and (position := find_carry(arguments)) is not None:
            slots, cursor = arguments[position : position + 2]
            self._carry = position, slots, cursor
            args, kwargs = with_carry(args, kwargs, position, slots[cursor[0] : cursor[0] + WINDOW], [0])
        self.tensors: list[torch.Tensor] = []
        self.spec = encode((args, kwargs), self.tensors)
        self.layout: tuple[tuple[torch.Size, torch.dtype], ...] = tuple(map(_shape_and_dtype, self.tensors))
        self.dtype, self.device, self.is_light, has_bool_mask = _inspect(self.layout, *map(_home, self.tensors))
        self.opaque_attention = host.attention_is_special(self.options, has_bool_mask)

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
            for index in _tensor_indices(spec):
                names[index] = "input" if name in ("args", "kwargs") else name
        return names


def _tensor_indices(spec: Any) -> list[int]:
    if not isinstance(spec, tuple):
        return []
    if len(spec) == 2 and spec[0] in ("tensor", "length") and isinstance(spec[1], int):
        return [spec[1]]
    return [index for part in spec for index in _tensor_indices(part)]


def as_program_inputs(tensors: Sequence[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
    """Artifacts check nothing: a wrong stride would give a wrong result. `weights` must be contiguous."""
    inputs = [*map(torch.Tensor.contiguous, tensors), *weights]
    if inputs[0].is_cpu or not math.gcd(*map(torch.Tensor.data_ptr, inputs)) % _CUDA_ALIGNMENT:
        return inputs
    return [tensor.clone() if tensor.data_ptr() % _CUDA_ALIGNMENT else tensor for tensor in inputs]
