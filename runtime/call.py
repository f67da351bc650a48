"""One call of a region, taken apart into its tensors, its `transformer_options` and all the rest."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from ..contract import Uncompilable
from ..contract.carry import WINDOW, find_carry, with_carry
from ..contract.values import OPTIONS_SLOT, PLAIN_TENSORS, decode, encode
from . import host

_OPTIONS = "transformer_options"
_CUDA_ALIGNMENT = 16


@functools.cache
def parameter_names(cls: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(cls.forward).parameters)[1:]


class Call:
    __slots__ = ("_carry", "device", "dtype", "layout", "opaque_attention", "options", "spec", "tensors")

    def __init__(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.options: dict[str, Any] | None = None
        names = parameter_names(cls)
        if isinstance(kwargs.get(_OPTIONS), dict):
            self.options, kwargs = kwargs[_OPTIONS], {**kwargs, _OPTIONS: OPTIONS_SLOT}
        elif _OPTIONS in names[: len(args)] and isinstance(args[place := names.index(_OPTIONS)], dict):
            self.options, args = args[place], (*args[:place], OPTIONS_SLOT, *args[place + 1 :])
        self._carry: tuple[int, list[Any], list[int]] | None = None
        if (position := find_carry(arguments := [*args, *kwargs.values()])) is not None:
            slots, cursor = arguments[position : position + 2]
            self._carry = position, slots, cursor
            args, kwargs = with_carry(args, kwargs, position, slots[cursor[0] : cursor[0] + WINDOW], [0])
        self.tensors: list[torch.Tensor] = []
        self.spec = encode((args, kwargs), self.tensors)
        self.layout = tuple([(tensor.shape, tensor.dtype) for tensor in self.tensors])
        first = next((tensor for tensor in self.tensors if tensor.is_floating_point()), None)
        if first is None:
            raise Uncompilable("it takes no floating-point tensor")
        self.dtype, self.device = first.dtype, first.device
        for tensor in self.tensors:
            if type(tensor) not in PLAIN_TENSORS:
                raise Uncompilable(f"it is given a {type(tensor).__name__}")
            if tensor.device != self.device or not tensor.numel():
                raise Uncompilable("one of its inputs is empty or on another device")
        has_bool_mask = any(dtype == torch.bool for _, dtype in self.layout)
        self.opaque_attention = host.attention_is_special(self.options, has_bool_mask)

    @property
    def is_light(self) -> bool:
        """A vector per sample, as in a time embedding: reading the weights is all the work."""
        return all(len(shape) <= 2 for shape, _ in self.layout)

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


def as_program_inputs(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Artifacts check nothing: a wrong stride would give a wrong result."""
    inputs = [tensor.contiguous() for tensor in tensors]
    if device.type == "cpu":
        return inputs
    return [tensor.clone() if tensor.data_ptr() % _CUDA_ALIGNMENT else tensor for tensor in inputs]
