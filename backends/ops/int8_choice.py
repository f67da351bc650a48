"""Runs a rotated int8 layer on Kiln's kernels or on comfy_kitchen's, whichever is faster on this card."""

import functools
import math
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from ...contract.comparison import ROUNDING_LAYERS, all_finite, compare
from ...contract.recording import may_wait_for_device
from .fastest_attention import CHOOSER, MARGIN, milliseconds

_OWN, _KITCHEN = "kiln", "comfy_kitchen"
_ROUNDS = 3

Product = Callable[[], torch.Tensor]


def kitchen_product() -> Callable[..., torch.Tensor] | None:
    """ComfyUI has imported the library, if it is there."""
    return getattr(sys.modules.get(_KITCHEN), "int8_linear", None)


class Int8Chooser:
    def __init__(self, wrapper_globals: Mapping[str, Any]) -> None:
        self._functions = wrapper_globals
        self._chosen: dict[Hashable, str] = {}

    def multiply(
        self,
        rows: torch.Tensor,
        weight: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        group: int,
        dtype: torch.dtype,
        function: str,
    ) -> torch.Tensor:
        own: Product = functools.partial(self._functions[function], rows, weight, scales, bias)
        if (library := kitchen_product()) is None:
            return own()

        def theirs() -> torch.Tensor:
            added = None if bias is None else bias.to(dtype)
            return library(rows, weight, scales, added, dtype, convrot=True, convrot_groupsize=group).contiguous()

        # One choice serves all counts of rows within a factor of two.
        case = rows.shape[0].bit_length(), tuple(weight.shape), group, dtype
        if case not in self._chosen and may_wait_for_device():
            about = f"{torch.cuda.get_device_name(rows.device)}, torch {torch.__version__}, int8 {case}"
            if (name := _choose(about, own, theirs)) is not None:
                self._chosen[case] = name
        return theirs() if self._chosen.get(case) == _KITCHEN else own()


def _choose(about: str, own: Product, theirs: Product) -> str | None:
    """None if these tensors can prove nothing. Kiln's own always runs, so that the worker's trial covers it."""
    if not all_finite([expected := own()]):
        return None
    try:
        is_same = compare([theirs()], [expected], [], ROUNDING_LAYERS).acceptable
    except Exception:  # The library has no kernel for this card, these sizes or the memory that is left.
        return _OWN
    if not is_same:
        return _OWN
    notes = CHOOSER.notes
    if notes and (remembered := notes.chosen_kernel(about)):
        return remembered
    own_ms = their_ms = math.inf
    for _ in range(_ROUNDS):
        own_ms, their_ms = min(own_ms, milliseconds(own, 1)), min(their_ms, milliseconds(theirs, 1))
    name = _KITCHEN if their_ms < MARGIN * own_ms else _OWN
    if notes:
        notes.note_chosen_kernel(about, name)
    return name
