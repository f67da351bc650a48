"""CPU buffers whose pages stay mapped between calls: faulting in fresh ones can cost as much as filling them."""

import math
import mmap
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ...system.pages import map_pages

SEGMENT_BYTES = 1 << 30
"""Address space only: a page takes memory once it has been written."""

SMALLEST_POOLED_BYTES = 1 << 16
"""malloc already reuses smaller blocks."""


def extent(size: Sequence[int], stride: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last."""
    return 0 if 0 in size else 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))


def dense_strides(size: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(length, 1) for length in size[index + 1 :]) for index in range(len(size)))


class _Lease(NamedTuple):
    start: int
    end: int
    window: "weakref.ref[memoryview]"
    """The tensor's storage holds the only reference, so this dies with the tensor's last view."""


class _Segment:
    def __init__(self, size: int) -> None:
        self._memory = map_pages(size)
        self._leases: list[_Lease] = []

    def lease(self, size: int) -> memoryview | None:
        """The lowest free range that fits, which keeps the number of touched pages small."""
        for index, (start, end) in enumerate(self._gaps()):
            if end - start >= size:
                window = memoryview(self._memory)[start : start + size]
                self._leases.insert(index, _Lease(start, start + size, weakref.ref(window)))
                return window
        return None

    def discard_free_pages(self) -> None:
        if sys.platform != "win32":
            for start, end in self._gaps():
                if end > start:
                    self._memory.madvise(mmap.MADV_DONTNEED, start, end - start)

    def _gaps(self) -> Iterator[tuple[int, int]]:
        self._leases = [lease for lease in self._leases if lease.window() is not None]
        start = 0
        for lease in self._leases:
            yield start, lease.start
            start = lease.end
        yield start, len(self._memory)


class Pool:
    """Hands out uninitialised tensors. A range is reused, at any size, once the storage on it has died."""

    def __init__(self, segment_bytes: int = SEGMENT_BYTES) -> None:
        self._segment_bytes = segment_bytes
        self._segments: list[_Segment] = []
        self._lock = threading.Lock()

    def empty(self, size: Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return self.empty_strided(size, dense_strides(size), dtype)

    def empty_strided(self, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        count = extent(size, stride)
        if count * dtype.itemsize < SMALLEST_POOLED_BYTES:
            return torch.empty_strided(size, stride, dtype=dtype, device="cpu")
        window = self._lease(-(-count * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE)
        return torch.frombuffer(window, dtype=dtype, count=count).as_strided(size, stride)

    def release(self) -> None:
        """Give the memory back. A segment that still holds a tensor is unmapped when that tensor dies."""
        with self._lock:
            for segment in self._segments:
                segment.discard_free_pages()
            self._segments.clear()

    def _lease(self, size: int) -> memoryview:
        with self._lock:
            while True:
                for segment in self._segments:
                    if (window := segment.lease(size)) is not None:
                        return window
                self._segments.append(_Segment(max(size, self._segment_bytes)))


POOL = Pool()
