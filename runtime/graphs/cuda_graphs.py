"""The server's CUDA graphs, each of which launches all the kernels of a step or a call at once.

A graph reads its weights from fixed addresses. It is found by the addresses of the call's live weights, so a LoRA that
rewrites them is followed, and weights that have moved find no graph. It holds no weight, and outlasts its run.

All graphs are dropped together or not at all: the end of one frees the cuBLAS workspace that the others write to.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ...backends import Program
from ...contract.comparison import all_finite
from ...contract.recording import Buffers, Graph, record, require_same
from .. import host
from ..failure import first_line, is_device_fault

CALL_BYTES_PER_INPUT_BYTE = 24
"""A guess at what a block allocates."""
NO_ROOM = "a recording would push weights off the card"
_MOST_GRAPHS = 1024
_MOST_SIGHTINGS = 8192
_NEGLIGIBLE_SHARE = 0.03
"""Of the card's memory. Graphs that hold less stay when ComfyUI is short of it, and when a run did not use them."""
REPLAYS_TO_REPAY = 8
"""A recording runs its program three times."""

Key = tuple[Hashable, ...]

log = logging.getLogger("kiln")


class CudaGraphs:
    def __init__(self, at_risk: Callable[[torch.device], AbstractContextManager[None]]) -> None:
        """`at_risk` goes around each recording, and lets the next start know if the server died in it."""
        self._at_risk = at_risk
        self._graphs: dict[Key, Graph] = {}
        self._sightings: Counter[Key] = Counter()
        self._used: set[Key] = set()
        self._tried: set[Key] = set()
        self._pools: dict[torch.device, Any] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._buffer_bytes = self._pool_bytes = self._replays = 0
        self._patience = 1
        """Doubles each time that graphs are dropped before they have repaid their recording."""
        self._failures: dict[Hashable, str] = {}
        """By program, why its recording failed."""

    @staticmethod
    def key(program: Program, kind: Hashable, weights: Sequence[torch.Tensor]) -> Key:
        return program, kind, *map(torch.Tensor.data_ptr, weights)

    def replay(self, key: Key, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor] | None:
        """None if there is no such graph."""
        if (graph := self._graphs.get(key)) is None:
            return None
        self._used.add(key)
        self._replays += 1
        return graph.replay(inputs)

    def is_due(self, key: Key, sightings: int) -> bool:
        """Counts a call that found no graph, and tells whether to try a recording now. That is once in a run."""
        self._sightings[key] += 1
        if key in self._tried or self._sightings[key] < sightings * self._patience:
            return False
        self._tried.add(key)
        return True

    def forget_sightings(self, keys: Iterable[Key]) -> None:
        for key in keys:
            del self._sightings[key]

    def record(
        self,
        key: Key,
        program: Program,
        inputs: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor],
        expected: Sequence[torch.Tensor],
        need_bytes: int,
    ) -> str:
        """Gives why there is no graph, or nothing. `program` takes the inputs and then the weights.

        `expected` is what it has just given for them, and `need_bytes` the most that it allocates.
        """
        device, own = inputs[0].device, key[0]
        buffer_bytes = sum(tensor.nbytes for tensor in (*inputs, *expected))
        if own in self._failures:
            return self._failures[own]
        if len(self._graphs) >= _MOST_GRAPHS:
            return "there are too many"
        # The run before the recording and the graph each have memory of their own.
        if not host.has_room_without_eviction(device, 2 * need_bytes + buffer_bytes):
            return NO_ROOM
        if not all_finite(expected):
            return "the result has NaN or infinite values"
        shared = next((graph.buffers for other, graph in self._graphs.items() if other[:2] == key[:2]), None)
        try:
            with host.outside_allocation_record(), self._at_risk(device):
                graph = record(
                    program, shared or Buffers.like(inputs, expected), weights, *self._stream_and_pool(device)
                )
                require_same(graph, inputs, expected)
        except RuntimeError as error:
            if is_device_fault(error):
                raise
            self._failures[own] = f"the recording failed: {first_line(error)}"
            log.warning("Kiln: a step runs without a CUDA graph, since %s", self._failures[own])
            self.clear()
            return self._failures[own]
        self._graphs[key] = graph
        self._used.add(key)
        self._buffer_bytes += 0 if shared else buffer_bytes
        self._pool_bytes = max(self._pool_bytes, need_bytes)
        return ""

    def end_run(self) -> None:
        """Lets go of graphs that have fallen out of use, once they matter. A run that used none tells nothing."""
        is_stale = 0 < len(self._used) < len(self._graphs)
        if is_stale and (len(self._graphs) >= _MOST_GRAPHS or not self._is_negligible(self._buffer_bytes)):
            self.clear()
        if len(self._sightings) > _MOST_SIGHTINGS:
            self._sightings.clear()
        self._used.clear()
        self._tried.clear()

    def give_back(self, is_wanted_whole: bool) -> bool:
        """For when ComfyUI is short of memory, as it is at most VAE decodes. Tells whether any was freed."""
        return (is_wanted_whole or not self._is_negligible(self._buffer_bytes + self._pool_bytes)) and self.clear()

    def clear(self) -> bool:
        """Tells whether there were any. Those that are still needed are recorded again."""
        count, devices = len(self._graphs), list(self._pools)
        if count:
            self._patience = 1 if self._replays >= REPLAYS_TO_REPAY * count else 2 * self._patience
        for table in (self._graphs, self._sightings, self._used, self._tried, self._pools):
            table.clear()
        self._buffer_bytes = self._pool_bytes = self._replays = 0
        for device in devices:
            host.trim_graph_memory(device)
        return count > 0

    def _is_negligible(self, size: int) -> bool:
        return all(
            size < _NEGLIGIBLE_SHARE * torch.cuda.get_device_properties(each).total_memory for each in self._pools
        )

    def _stream_and_pool(self, device: torch.device) -> tuple[torch.cuda.Stream, Any]:
        if device not in self._streams:
            # Torch hands out its usual streams in rotation, and ComfyUI records graphs of its own on one of them.
            self._streams[device] = torch.cuda.Stream(device, priority=-1)
        if device not in self._pools:
            self._pools[device] = torch.cuda.graph_pool_handle()
        return self._streams[device], self._pools[device]
