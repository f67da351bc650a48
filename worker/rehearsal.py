"""Records an artifact as a CUDA graph before the server does, since a recording that fails can abort the process."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import backends
from ..contract import messages
from ..contract.comparison import all_finite
from ..contract.recording import Buffers, record, require_same
from .trace import Trace


@torch.no_grad()
def run(task: messages.RehearsalTask, folder: Path, on_stage: Callable[[str], None]) -> dict[str, Any]:
    on_stage("rehearsal")
    request = task["request"].copy()
    request["inputs"] = list(zip(task["rehearsed_shapes"], (dtype for _, dtype in request["inputs"]), strict=True))
    trace = Trace(request, shares_weights=True)
    backend = backends.backend(task["backend"])
    program = backend.load(folder / messages.ARTIFACT, task["handle"], trace.device)
    weights = trace.weights_for_program(task["int8_copies"])
    expected = program([*trace.inputs, *weights])
    stream, pool = torch.cuda.Stream(trace.device), torch.cuda.graph_pool_handle()
    graph = record(program, Buffers.like(trace.inputs, expected), weights, stream, pool)
    # The second replay takes its memory anew, and the end of a graph is a way to abort too.
    for _ in range(2):
        if all_finite(expected):
            require_same(graph, trace.inputs, expected)
        else:
            graph.replay(trace.inputs)
    del graph
    torch.cuda.synchronize(trace.device)
    backend.release_memory()
    return {}
