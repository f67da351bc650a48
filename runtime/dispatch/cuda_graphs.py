"""Replays small calls as CUDA graphs, since launching their kernels one by one takes longer than running them.

A graph reads its weights from fixed addresses. It is found by the addresses of the call's live weights, so a LoRA that
rewrites them is followed, and weights that have moved find no graph.
"""

import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...backends import Program
from ...contract.comparison import compare
from .. import host

_SIGHTINGS = 3
"""Calls with the same addresses, after which the weights count as staying put."""
_LARGEST_INPUT_BYTES = 16 << 20
"""Beyond this the kernels outlast their launches, and the graph's memory would be held for nothing."""
_LEAST_WEIGHTS = 5
"""A lone layer takes fewer launches than copying its input and output does."""
_MOST_GRAPHS = 1024

log = logging.getLogger("kiln")


@dataclass
class _Buffers:
    """Shared by all graphs of one program and one set of sizes, which never run at the same time."""

    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]


@dataclass
class _Graph:
    recording: Any
    buffers: _Buffers

    def replay(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        torch._foreach_copy_(self.buffers.inputs, list(inputs))
        self.recording.replay()
        return list(map(torch.Tensor.clone, self.buffers.outputs))


class CudaGraphs:
    """Those of one model. They hold no weight, and outlast a run because recording costs more than one run saves."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[Hashable, ...], _Graph] = {}
        self._sightings: Counter[tuple[Hashable, ...]] = Counter()
        self._pool: Any = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._failure = ""
        self._replays = 0
        self._is_settling = False

    def run(self, program: Program, kind: Hashable, tensors: list[torch.Tensor], count: int) -> Sequence[torch.Tensor]:
        """As `program(tensors)`. The first `count` are the call's inputs, and `kind` stands for their sizes."""
        if len(tensors) - count < _LEAST_WEIGHTS:
            return program(tensors)
        inputs = tensors[:count]
        key = (program, kind, *map(torch.Tensor.data_ptr, tensors[count:]))
        self._sightings[key] += 1
        if (graph := self._graphs.get(key)) is not None:
            self._replays += 1
            return graph.replay(inputs)
        self._is_settling |= self._sightings[key] <= _SIGHTINGS
        has_room = len(self._graphs) < _MOST_GRAPHS and not self._failure
        if has_room and self._sightings[key] == _SIGHTINGS and sum(t.nbytes for t in inputs) <= _LARGEST_INPUT_BYTES:
            outputs = program(list(tensors))
            try:
                with host.outside_allocation_record():
                    self._graphs[key] = self._record(program, kind, inputs, tensors[count:], outputs)
            except RuntimeError as error:
                self._failure = f"no CUDA graph could be recorded: {error}".splitlines()[0]
                log.warning("Kiln: %s", self._failure)
                self.clear()
            return outputs
        return program(tensors)

    def end_step(self) -> bool:
        """Whether graphs were recorded in it or are still to be, so that its time says nothing about later steps."""
        is_settling, self._is_settling = self._is_settling, False
        return is_settling

    def end_run(self) -> str:
        """Drop the graphs that the run did not use. Returns a note for its report."""
        self._graphs = {key: graph for key, graph in self._graphs.items() if key in self._sightings}
        self._sightings.clear()
        replays, self._replays = self._replays, 0
        return self._failure or f"{replays} as CUDA graphs"

    def clear(self) -> None:
        self._graphs.clear()

    def _record(
        self,
        program: Program,
        kind: Hashable,
        inputs: list[torch.Tensor],
        weights: list[torch.Tensor],
        expected: Sequence[torch.Tensor],
    ) -> _Graph:
        buffers = next((graph.buffers for key, graph in self._graphs.items() if key[:2] == (program, kind)), None)
        if buffers is None:
            with torch.inference_mode(False):
                buffers = _Buffers(list(map(torch.zeros_like, inputs)), list(map(torch.empty_like, expected)))
        if not self._graphs:
            # A pool ends with its last graph.
            self._pool = torch.cuda.graph_pool_handle()
        graph, device = _Graph(torch.cuda.CUDAGraph(), buffers), inputs[0].device
        stream = self._streams.get(device) or self._streams.setdefault(device, torch.cuda.Stream(device))
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            # Libraries set up their workspace for a stream on its first use, which must not be recorded.
            program([*buffers.inputs, *weights])
            graph.recording.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                torch._foreach_copy_(buffers.outputs, list(program([*buffers.inputs, *weights])))
            finally:
                graph.recording.capture_end()
        torch.cuda.current_stream(device).wait_stream(stream)
        if not (comparison := compare(graph.replay(inputs), expected, inputs)).acceptable:
            raise RuntimeError(f"a replay is off by {comparison.error:.2g}")
        return graph
