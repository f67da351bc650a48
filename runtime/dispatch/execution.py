"""Runs an artifact for one call, and on its first call compares it with eager."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ... import backends
from ...backends.attention import CALL_OPTIONS
from ...backends.opaque_linear import CALL_LAYERS
from ...contract import Uncompilable
from ...contract.clock import synchronised_clock
from ...contract.comparison import Comparison, all_finite, compare
from ...contract.values import encode
from .. import host
from ..artifacts import quarantine
from ..artifacts.artifact import Artifact
from ..artifacts.guards import Options
from ..blocks.call import Call, as_program_inputs
from ..blocks.swap import Forward
from ..blocks.weights import Weights
from .cuda_graphs import CudaGraphs


def execute(
    artifact: Artifact,
    call: Call,
    weights: Weights,
    options: Options,
    recorder: quarantine.CrashRecorder,
    graphs: CudaGraphs | None,
) -> Sequence[torch.Tensor]:
    """The artifact's flat outputs. The call's own tensors are left as they are."""
    assert artifact.program is not None
    if weights.layers_cast and not artifact.entry.meta["casts_to_input"]:
        raise Uncompilable("its weights are offloaded or patched, and its layers compute in several precisions")
    after_use: list[Callable[[], None]] = []
    options_token, layers_token = CALL_OPTIONS.set(options), CALL_LAYERS.set(weights.opaque_layers)
    try:
        inputs = as_program_inputs(call.tensors, weights.take(after_use))
        recorder.running[:] = artifact.label
        if graphs is None:
            return artifact.program(inputs)
        return graphs.run(artifact.program, call.layout, inputs, len(call.tensors))
    finally:
        recorder.running[:] = quarantine.NOTHING
        CALL_OPTIONS.reset(options_token)
        CALL_LAYERS.reset(layers_token)
        for give_back in after_use:
            give_back()


def without_override(options: Options) -> Options:
    """A patch must run exactly as often as in eager, so the extra runs of a comparison leave it out."""
    if options is None or host.OVERRIDE not in options:
        return options
    return {name: value for name, value in options.items() if name != host.OVERRIDE}


@dataclass
class Reference:
    """What eager makes of a call, laid out as the artifact's outputs are."""

    outputs: list[torch.Tensor]
    seconds: float
    has_same_form: bool

    @property
    def can_judge(self) -> bool:
        return all_finite(self.outputs)

    def judge(self, outputs: Sequence[torch.Tensor], call: Call, precision: str) -> Comparison:
        return compare(outputs if self.has_same_form else [], self.outputs, call.tensors, precision)


def run_reference(artifact: Artifact, call: Call, eager: Forward, options: Options) -> Reference:
    """On copies, since blocks overwrite their inputs."""
    # Otherwise the backend's buffers and eager's would add up.
    backends.backend(artifact.backend).release_memory()
    copies = [tensor.clone() for tensor in call.tensors]
    args, kwargs = call.arguments(copies, options)
    started = synchronised_clock(call.device)
    returned: Any = eager(*args, **kwargs)
    seconds = synchronised_clock(call.device) - started
    known = list(copies)
    has_same_form = encode(call.outcome(returned, args, kwargs), known) == artifact.returned
    return Reference([*(copies[index] for index in artifact.written), *known[len(copies) :]], seconds, has_same_form)
