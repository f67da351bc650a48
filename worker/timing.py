"""Times an artifact against the block that it replaces."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import backends
from ..contract import messages
from ..contract.clock import synchronised_clock
from .trace import Trace

_ROUNDS = range(3, 30)
_ENOUGH_S = 0.3


@torch.no_grad()
def run(task: messages.TimingTask, folder: Path, on_stage: Callable[[str], None]) -> dict[str, Any]:
    """The best time of each. They take turns, so that a change in the machine's load reaches both."""
    on_stage("timing")
    trace = Trace(task["request"], shares_weights=task["shares_weights"])
    trace.run_eager()
    backend = backends.backend(task["backend"])
    program = backend.load(folder / messages.ARTIFACT, task["handle"], trace.device)
    weights = trace.weights_for_program(task["int8_copies"])
    eager_s: list[float] = []
    compiled_s: list[float] = []
    with trace.eager() as eager:
        while len(eager_s) < _ROUNDS.start or (len(eager_s) < _ROUNDS.stop and sum(eager_s) < _ENOUGH_S):
            eager_s.append(_seconds(eager, trace.device))
            compiled_s.append(_seconds(lambda: program([*trace.inputs, *weights]), trace.device))
    backend.release_memory()
    return {"eager_s": min(eager_s), "compiled_s": min(compiled_s)}


def _seconds(function: Callable[[], object], device: torch.device) -> float:
    started = synchronised_clock(device)
    function()
    return synchronised_clock(device) - started
