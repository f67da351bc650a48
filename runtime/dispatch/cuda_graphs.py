"""Replays small calls as CUDA graphs, since launching their kernels one by one takes longer than running them.

A graph reads its weights from fixed addresses. It is found by the addresses of the call's live weights, so a LoRA that
rewrites them is followed, and weights that have moved find no graph.
"""

import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ...backends import Program
from ...contract.recording import Buffers, Graph, record, require_same
from .. import host
from ..failure import first_line

_SIGHTINGS = 3
"""Calls with the same addresses, after which the weights count as staying put."""
_LARGEST_INPUT_BYTES = 64 << 20
"""Beyond this the kernels outlast their launches, and the graph's memory would be held for nothing."""
_LEAST_WEIGHTS = 5
"""A lone layer takes fewer launches than copying its input and output does."""
_MOST_GRAPHS = 1024
_HOST_BOUND_FLOPS = {"cpu": 1e8, "cuda": 2e11}
"""In a region call. The device does this much in two or three milliseconds."""

log = logging.getLogger("kiln")


def is_host_bound(flops_per_call: float, device: torch.device) -> bool:
    return flops_per_call < _HOST_BOUND_FLOPS.get(device.type, 0)


class CudaGraphs:
    """Those of one model. They hold no weight, and outlast a run because recording costs more than one run saves."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[Hashable, ...], Graph] = {}
        self._sightings: Counter[tuple[Hashable, ...]] = Counter()
        self._pool: Any = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self.failure = ""
        self.replays = 0
        self._is_settling = False

    def run(
        self, program: Program, kind: Hashable, tensors: list[torch.Tensor], count: int, sightings: int = _SIGHTINGS
    ) -> Sequence[torch.Tensor]:
        """As a `Launcher`. The call is recorded when it has been seen this often with its weights in the same place."""
        if len(tensors) - count < _LEAST_WEIGHTS or self.failure:
            return program(tensors)
        inputs = tensors[:count]
        key = (program, kind, *map(torch.Tensor.data_ptr, tensors[count:]))
        self._sightings[key] += 1
        if (graph := self._graphs.get(key)) is not None:
            self.replays += 1
            return graph.replay(inputs)
        is_small = sum(tensor.nbytes for tensor in inputs) <= _LARGEST_INPUT_BYTES
        if self._sightings[key] != sightings or not is_small or len(self._graphs) >= _MOST_GRAPHS:
            return program(tensors)
        self._is_settling = True
        outputs = program(list(tensors))
        try:
            with host.outside_allocation_record():
                self._graphs[key] = self._record(program, kind, inputs, tensors[count:], outputs)
        except RuntimeError as error:
            if host.is_device_fault(error):
                raise
            self.failure = f"no CUDA graph could be recorded: {first_line(error)}"
            log.warning("Kiln: %s", self.failure)
            self.clear()
        return outputs

    def end_step(self) -> bool:
        """Whether graphs were recorded in it, so that its time says nothing about later steps."""
        is_settling, self._is_settling = self._is_settling, False
        return is_settling

    def end_run(self) -> None:
        """Drop the graphs that the run did not use."""
        self._graphs = {key: graph for key, graph in self._graphs.items() if key in self._sightings}
        self._sightings.clear()
        self.replays = 0

    def clear(self) -> bool:
        """Whether there were any. Those that are still needed are recorded again."""
        had_any = bool(self._graphs)
        self._graphs.clear()
        self._sightings.clear()
        return had_any

    def _record(
        self,
        program: Program,
        kind: Hashable,
        inputs: list[torch.Tensor],
        weights: list[torch.Tensor],
        expected: Sequence[torch.Tensor],
    ) -> Graph:
        shared = (graph.buffers for key, graph in self._graphs.items() if key[:2] == (program, kind))
        buffers = next(shared, None) or Buffers.like(inputs, expected)
        if not self._graphs:
            # A pool ends with its last graph.
            self._pool = torch.cuda.graph_pool_handle()
        device = inputs[0].device
        stream = self._streams.get(device) or self._streams.setdefault(device, torch.cuda.Stream(device))
        graph = record(program, buffers, weights, stream, self._pool)
        require_same(graph, inputs, expected)
        return graph
