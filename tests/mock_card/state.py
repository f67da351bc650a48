"""The file that a card's processes share. `driver/card.h` has the same layout."""

import ctypes
import mmap
from dataclasses import astuple, dataclass, fields
from pathlib import Path

_MOST_PROCESSES = 4096


@dataclass(frozen=True)
class Counts:
    """What the driver was asked to do. Launches and copies in a graph count as its nodes, at each replay."""

    aten_launches: int = 0
    triton_launches: int = 0
    library_launches: int = 0
    copies: int = 0
    uploaded_bytes: int = 0
    syncs: int = 0
    allocations: int = 0
    maps: int = 0
    unmaps: int = 0
    captures: int = 0
    graph_launches: int = 0
    graph_nodes: int = 0
    graphs_destroyed: int = 0

    @property
    def launches(self) -> int:
        """Kernels that were launched one by one."""
        return self.aten_launches + self.triton_launches + self.library_launches

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


class Process(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_int64),
        ("used_bytes", ctypes.c_int64),
        ("graph_pool_bytes", ctypes.c_int64),
        ("counts", ctypes.c_int64 * len(fields(Counts))),
    )


class State(ctypes.Structure):
    _fields_ = (
        ("total_bytes", ctypes.c_int64),
        ("foreign_bytes", ctypes.c_int64),
        ("has_values", ctypes.c_int64),
        ("kernel_seconds", ctypes.c_double),
        ("library_seconds", ctypes.c_double),
        ("link_seconds_per_byte", ctypes.c_double),
        ("process_count", ctypes.c_int64),
        ("processes", Process * _MOST_PROCESSES),
    )


def map_state(path: Path) -> State:
    """Maps the file, which is made if it is missing."""
    with path.open("a+b") as file:
        file.truncate(ctypes.sizeof(State))
        return State.from_buffer(mmap.mmap(file.fileno(), 0))
