"""Keeps the 8-bit copies of weights that artifacts in `precision=int8` take."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ...backends.ops.int8 import Quantised, quantise_weight, with_int8_copies
from .. import host


@dataclass
class _Copy:
    quantised: Quantised
    checksum: torch.Tensor
    checked_in: object


def _checksum(weight: torch.Tensor) -> torch.Tensor:
    """ComfyUI's weights count no versions, and a patch may rewrite one in place. Sums of its bits notice that."""
    words = (weight if weight.storage_offset() % 4 == 0 else weight.clone()).view(torch.int32)
    return torch.cat([words.sum(1, dtype=torch.int32), words.sum(0, dtype=torch.int32)])


class Int8Copies:
    """They end with their block, or when ComfyUI is short of memory. Without room, a copy serves one call."""

    def __init__(self) -> None:
        self._kept: WeakKeyDictionary[nn.Module, dict[int, _Copy]] = WeakKeyDictionary()

    def substitute(
        self, block: nn.Module, tensors: list[torch.Tensor], positions: Sequence[int], input_count: int, period: object
    ) -> list[torch.Tensor]:
        """No weight changes within one `period`. With None, any may have changed since the last call."""
        kept = self._kept.setdefault(block, {})
        return with_int8_copies(tensors, positions, lambda at: self._copy(kept, at - input_count, tensors[at], period))

    def clear(self, _is_wanted_whole: bool = True) -> bool:
        had_any = any(self._kept.values())
        self._kept.clear()
        return had_any

    def _copy(self, kept: dict[int, _Copy], index: int, weight: torch.Tensor, period: object) -> Quantised:
        copy = kept.get(index)
        if copy is not None and (copy.quantised[0].shape, copy.checksum.device) == (weight.shape, weight.device):
            is_checked = period is not None and copy.checked_in is period
            if is_checked or torch.equal(copy.checksum, _checksum(weight)):
                copy.checked_in = period
                return copy.quantised
        del copy
        kept.pop(index, None)
        if not host.has_room(weight.device, weight.numel()):
            return quantise_weight(weight)
        host.when_memory_is_short(self.clear)
        with host.outside_allocation_record():
            kept[index] = _Copy(quantise_weight(weight), _checksum(weight), period)
        return kept[index].quantised


INT8_COPIES = Int8Copies()
