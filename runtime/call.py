"""One call of a region, taken apart into its tensors, its `transformer_options` and all the rest."""

import functools
import inspect
import math
from collections.abc import Sequence
from itertools import compress, repeat
from operator import attrgetter, is_
from types import NoneType
from typing import Any

import torch

from ..contract import Uncompilable
from ..contract.carry import WINDOW, find_carry, with_carry
from ..contract.values import OPTIONS_SLOT, PLAIN_TENSORS, OptionsSlot, Spec, decode, encode
from . import host
from .weights import tensor_guards

_OPTIONS = "transformer_options"
_CUDA_ALIGNMENT = 16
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
        self.dtype, self.device = next(dtype for dtype in dtypes if dtype.is_floating_point), traits[0][3]
        for shape, _, cls, device in traits:
            if cls not in PLAIN_TENSORS:
                raise Uncompilable(f"it is given a {cls.__name__}")
            if device != self.device or 0 in shape:
                raise Uncompilable("one of its inputs is empty or on another device")
        # With a vector per sample, as in a time embedding, reading the weights is all the work.
        self.is_light = all(len(shape) <= 2 for shape, _ in self.layout)
        self.has_bool_mask = torch.bool in dtypes
        self.guards: Any = None
        """On the tensors of the latest call that was looked up."""


_form = functools.lru_cache(maxsize=1024)(Form)


@functools.lru_cache(maxsize=1024)
def _plain_spec(kinds: tuple[type, ...], keywords: tuple[str, ...]) -> Spec | None:
    """The spec of a call with nothing but distinct tensors, None and the options, as most calls are."""
    if not set(kinds) <= {torch.Tensor, NoneType, OptionsSlot}:
        return None
    values = [
        torch.empty(0) if kind is torch.Tensor else OPTIONS_SLOT if kind is OptionsSlot else None for kind in kinds
    ]
    count = len(kinds) - len(keywords)
    return encode((tuple(values[:count]), dict(zip(keywords, values[count:], strict=True))), [])


class Call:
    __slots__ = ("_carry", "device", "dtype", "form", "layout", "opaque_attention", "options", "spec", "tensors")

    def __init__(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any], likely: Form | None = None) -> None:
        """`likely` is the form of the same block's last call, which is quicker to confirm than to look up."""
        self.options: dict[str, Any] | None = None
        names = parameter_names(cls)
        if isinstance(kwargs.get(_OPTIONS), dict):
            self.options, kwargs = kwargs[_OPTIONS], {**kwargs, _OPTIONS: OPTIONS_SLOT}
        elif _OPTIONS in names[: len(args)] and isinstance(args[place := names.index(_OPTIONS)], dict):
            self.options, args = args[place], (*args[:place], OPTIONS_SLOT, *args[place + 1 :])
        self._carry: tuple[int, list[Any], list[int]] | None = None
        arguments = [*args, *kwargs.values()]
        kinds = tuple(map(type, arguments))
        if list in kinds and (position := find_carry(arguments)) is not None:
            slots, cursor = arguments[position : position + 2]
            self._carry = position, slots, cursor
            args, kwargs = with_carry(args, kwargs, position, slots[cursor[0] : cursor[0] + WINDOW], [0])
        self.tensors: list[torch.Tensor] = list(compress(arguments, map(is_, kinds, repeat(torch.Tensor))))
        spec = _plain_spec(kinds, tuple(kwargs))
        if spec is None or len(set(map(id, self.tensors))) < len(self.tensors):
            self.tensors = []
            spec = encode((args, kwargs), self.tensors)
        if (form := likely) is None or form.spec != spec or not form.guards.check(*self.tensors):
            form = _form(spec, *map(_traits, self.tensors))
            form.guards = tensor_guards(self.tensors)
        self.form = form
        self.spec, self.layout, self.dtype, self.device = form.spec, form.layout, form.dtype, form.device
        self.opaque_attention = host.attention_is_special(self.options, form.has_bool_mask)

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
