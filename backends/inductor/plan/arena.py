"""Places a call's intermediate buffers in one allocation, where those that never live together share memory."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

ALIGNMENT = 256
"""cuBLAS picks its kernels by the alignment of their operands, up to this."""

SPARE_BYTES = 32 << 20
_SPARE_SHARE = 0.05
"""The larger of these two is what an arena may add to the peak of a call."""

Key = TypeVar("Key", bound=Hashable)


class Need(NamedTuple):
    """For memory, from one step up to and including another."""

    first: int
    last: int
    nbytes: int


@dataclass
class Arena(Generic[Key]):
    offsets: dict[Key, int]
    need: Need


def peak_bytes(needs: Iterable[Need]) -> int:
    changes = [change for first, last, nbytes in needs for change in ((first, nbytes), (last + 1, -nbytes))]
    return max(accumulate(nbytes for _, nbytes in sorted(changes)), default=0)


def plan_arena(movable: Mapping[Key, Need], others: Sequence[Need]) -> Arena[Key]:
    """An arena cannot lend its idle parts to the `others`. While that costs too much, its largest buffer leaves it."""
    least = peak_bytes([*movable.values(), *others])
    allowed = least + max(SPARE_BYTES, _SPARE_SHARE * least)
    inside = dict(sorted(movable.items(), key=lambda item: -item[1].nbytes))
    outside = list(others)
    while True:
        arena = _pack(inside)
        if peak_bytes([arena.need, *outside]) <= allowed:
            return arena
        outside.append(inside.pop(next(iter(inside))))


def _pack(needs: Mapping[Key, Need]) -> Arena[Key]:
    """Each in turn takes the lowest range that is free for its lifetime."""
    offsets: dict[Key, int] = {}
    placed: list[tuple[int, int, Need]] = []
    for key, need in needs.items():
        offset, size = 0, -(-max(need.nbytes, 1) // ALIGNMENT) * ALIGNMENT
        for start, end, other in sorted(placed):
            if other.first <= need.last and need.first <= other.last and start < offset + size:
                offset = max(offset, end)
        offsets[key] = offset
        placed.append((offset, offset + size, need))
    first = min((need.first for need in needs.values()), default=0)
    last = max((need.last for need in needs.values()), default=0)
    return Arena(offsets, Need(first, last, max((end for _, end, _ in placed), default=0)))
