"""Records a program's launches as a CUDA graph. The worker rehearses with the same code that the server then runs."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from .comparison import all_finite, compare

Program = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
_is_warming_up = ContextVar("kiln_is_warming_up", default=False)


@dataclass
class Buffers:
    """A graph's fixed inputs and outputs. Graphs that never run at the same time can share them."""

    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]

    def __post_init__(self) -> None:
        dtypes = [tensor.dtype for tensor in self.inputs]
        places = [[at for at, each in enumerate(dtypes) if each == dtype] for dtype in dict.fromkeys(dtypes)]
        self._by_dtype = [(group, [self.inputs[at] for at in group]) for group in places]

    def fill(self, inputs: Sequence[torch.Tensor]) -> None:
        """Torch copies many tensors in one launch only if they have the same dtype."""
        for group, buffers in self._by_dtype:
            torch._foreach_copy_(buffers, list(map(inputs.__getitem__, group)))

    @classmethod
    def like(cls, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> "Buffers":
        with torch.inference_mode(False):
            return cls(list(map(torch.zeros_like, inputs)), list(map(torch.empty_like, outputs)))


@dataclass
class Graph:
    recording: Any
    buffers: Buffers

    def replay(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self.buffers.fill(inputs)
        self.recording.replay()
        return list(map(torch.Tensor.clone, self.buffers.outputs))


def record(
    program: Program, buffers: Buffers, weights: Sequence[torch.Tensor], stream: torch.cuda.Stream, pool: Any
) -> Graph:
    """All that the program allocates is freed within the graph, so none of the graph's memory outlives a replay."""
    graph, device = Graph(torch.cuda.CUDAGraph(), buffers), buffers.inputs[0].device
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream):
            # Libraries set up their workspace for a stream on its first use, which must not be recorded.
            with _refusing_to_wait():
                program([*buffers.inputs, *weights])
            # Dynamic VRAM may evict pages for what the recording allocates.
            torch.cuda.synchronize(device)
            # A collection could free another graph, or a tensor of another stream.
            with without_collections():
                graph.recording.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    torch._foreach_copy_(buffers.outputs, list(program([*buffers.inputs, *weights])))
                finally:
                    graph.recording.capture_end()
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)
    return graph


def may_wait_for_device() -> bool:
    """Not in a recording, nor in the run before it, which must do the same."""
    return not (_is_warming_up.get() or torch.cuda.is_current_stream_capturing())


def require_same(graph: Graph, inputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    """Raises RuntimeError unless a replay gives what the program gave."""
    if not all_finite(expected):
        raise RuntimeError("the result has NaN or infinite values, so a replay cannot be compared")
    if not (comparison := compare(graph.replay(inputs), expected, inputs)).acceptable:
        raise RuntimeError(f"a replay is off by {comparison.error:.2g}")


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Waiting for the device is an error that can be caught here. In a recording it may abort the process."""
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch announces that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    token = _is_warming_up.set(True)
    try:
        yield
    finally:
        _is_warming_up.reset(token)
        torch.cuda.set_sync_debug_mode(usual)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
