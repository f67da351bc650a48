"""Places a call's intermediate buffers in one allocation, where those that never live together share memory."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

ALIGNMENT = 256
"""cuBLAS picks its kernels by the alignment of their operands, up to this."""

Key = TypeVar("Key", bound=Hashable)


class Spare(NamedTuple):
    """What an arena may add to the peak of a call: the larger of these two."""

    nbytes: int
    share: float


CPU_SPARE = Spare(1 << 20, 0.0)
GPU_SPARE = Spare(32 << 20, 0.05)
"""A fast card is through with a buffer of many megabytes in the time that it takes the host to allocate a few."""


class Need(NamedTuple):
    """For memory, from one step up to and including another."""

    first: int
    last: int
    nbytes: int


class _Range(NamedTuple):
    start: int
    end: int
    first: int
    last: int


@dataclass
class Placement(Generic[Key]):
    places: dict[Key, tuple[Key | None, int]]
    """Of each buffer that needs no allocation: the host that it lies in, or None for the arena, and its offset."""
    arena: Need
    hosts: dict[Key, Need]
    """A host is needed from the first step of its guests on."""


def peak_bytes(needs: Iterable[Need]) -> int:
    changes = [change for first, last, nbytes in needs for change in ((first, nbytes), (last + 1, -nbytes))]
    return max(accumulate(nbytes for _, nbytes in sorted(changes)), default=0)


def place(
    movable: Mapping[Key, Need], hosts: Mapping[Key, Need], others: Sequence[Need], spare: Spare
) -> Placement[Key]:
    """`hosts` are allocations of their own, such as outputs. `others` are those that a plan has no say in.

    An arena cannot lend its idle parts to either. If that costs too much, hosts take in buffers that end before they
    begin, and then the largest buffers are left out, one by one.
    """
    least = peak_bytes([*movable.values(), *hosts.values(), *others])
    allowed = least + max(spare.nbytes, spare.share * least)
    inside = dict(sorted(movable.items(), key=lambda item: (-item[1].nbytes, item[1].first - item[1].last)))
    outside = list(others)
    while True:
        for takes_guests in (False, True):
            placement = _pack(inside, hosts, takes_guests)
            if peak_bytes([placement.arena, *placement.hosts.values(), *outside]) <= allowed:
                return placement
        outside.append(inside.pop(next(iter(inside))))


def _pack(needs: Mapping[Key, Need], hosts: Mapping[Key, Need], takes_guests: bool) -> Placement[Key]:
    places: dict[Key, tuple[Key | None, int]] = {}
    taken: dict[Key | None, list[_Range]] = {home: [] for home in (*hosts, None)}
    for key, need in needs.items():
        size = -(-max(need.nbytes, 1) // ALIGNMENT) * ALIGNMENT
        later = [host for host in hosts if takes_guests and need.last < hosts[host].first]
        home = next((host for host in later if _lowest(taken[host], need, size) + size <= hosts[host].nbytes), None)
        offset = _lowest(taken[home], need, size)
        places[key] = home, offset
        taken[home].append(_Range(offset, offset + size, need.first, need.last))
    arena = Need(
        min((each.first for each in taken[None]), default=0),
        max((each.last for each in taken[None]), default=0),
        max((each.end for each in taken[None]), default=0),
    )
    earlier = {
        host: need._replace(first=min((each.first for each in taken[host]), default=need.first))
        for host, need in hosts.items()
    }
    return Placement(places, arena, earlier)


def _lowest(taken: Sequence[_Range], need: Need, size: int) -> int:
    """The first offset that is free for the whole of `need`."""
    offset = 0
    for other in sorted(taken):
        if other.first <= need.last and need.first <= other.last and other.start < offset + size:
            offset = max(offset, other.end)
    return offset
