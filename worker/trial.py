"""An artifact's first run: on random data, against eager, before any server loads it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import backends
from ..contract import messages
from ..contract.comparison import ROUNDING_LAYERS, all_finite, compare
from .errors import MismatchError
from .trace import Trace


@torch.no_grad()
def run(task: messages.TrialTask, folder: Path, on_stage: Callable[[str], None]) -> dict[str, Any]:
    """The part of a build that needs the card, for an artifact that was compiled without it."""
    on_stage("trial")
    request = task["request"].copy()
    request["inputs"] = list(zip(task["trial"]["shapes"], (dtype for _, dtype in request["inputs"]), strict=True))
    trace = Trace(request, shares_weights=True)
    expected = trace.run_eager()
    backend = backends.backend(task["backend"])
    weights = trace.weights_for_program(task["int8_copies"])
    allowed = ROUNDING_LAYERS if trace.has_rounding_layers else task["precision"]
    first_run(backend, folder / messages.ARTIFACT, task["handle"], trace.inputs, weights, expected, allowed)
    return {}


def first_run(
    backend: backends.Backend,
    artifact: Path,
    handle: backends.Handle,
    inputs: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
    precision: str,
) -> None:
    """Every artifact passes through here once, however it was built. Raises MismatchError."""
    program = backend.load(artifact, handle, inputs[0].device)
    originals = [tensor.clone() for tensor in inputs]
    actual = program([*inputs, *weights])
    if not all(map(torch.equal, originals, inputs)):
        raise MismatchError("on random data it wrote to its inputs")
    if all_finite(expected) and not (comparison := compare(actual, expected, originals, precision)).acceptable:
        raise MismatchError(f"on random data {comparison}")
    backend.release_memory()
