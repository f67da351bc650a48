"""Records a tape as a CUDA graph before the server does, since a recording that fails can abort the process."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import backends
from ..contract import messages
from ..contract.comparison import all_finite
from ..contract.recording import Buffers, record, require_same
from ..contract.tape import Given, program_of
from .examples import shared_weights


@torch.no_grad()
def run(task: messages.RehearsalTask, folder: Path, on_stage: Callable[[str], None]) -> dict[str, Any]:
    on_stage("rehearsal")
    torch.cuda.set_device(device := torch.device(task["device"]))
    artifacts = [
        backends.backend(name).load(folder / messages.artifact_folder(number), handle, device)
        for number, (name, handle) in enumerate(task["artifacts"])
    ]
    program = program_of(task["tape"], artifacts)
    tensors = _made_up(task["tape"]["givens"], device)
    inputs, expected = tensors[:1], program(tensors)
    stream, pool = torch.cuda.Stream(device, priority=-1), torch.cuda.graph_pool_handle()
    graph = record(program, Buffers.like(inputs, expected), tensors[1:], stream, pool)
    # The second replay takes its memory anew, and the end of a graph is a way to abort too.
    for _ in range(2):
        if all_finite(expected):
            require_same(graph, inputs, expected)
        else:
            graph.replay(inputs)
    del graph
    torch.cuda.synchronize(device)
    for name, _ in task["artifacts"]:
        backends.backend(name).release_memory()
    return {}


def _made_up(givens: list[Given], device: torch.device) -> list[torch.Tensor]:
    """They overlap in memory, so that a whole model's weights take little more than its largest few."""
    tensors = shared_weights([(list(shape), dtype) for _, shape, _, dtype in givens], device)
    for at, (_, shape, strides, _) in enumerate(givens):
        if tensors[at].stride() != tuple(strides):
            extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            tensors[at] = tensors[at].new_zeros(extent).as_strided(shape, strides)
    return tensors
