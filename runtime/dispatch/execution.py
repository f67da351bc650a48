"""Runs an artifact for one call, or the block itself as the reference for it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ... import backends
from ...backends.ops.attention import CALL_OPTIONS
from ...backends.ops.opaque_call import CALL_BLOCK
from ...backends.ops.opaque_linear import CALL_LAYERS
from ...contract.chunk_state import call_with_state
from ...contract.clock import synchronised_clock
from ...contract.comparison import Comparison, all_finite, compare
from ...contract.values import decode, encode
from .. import host
from ..artifacts.artifact import Artifact
from ..artifacts.guards import Options
from ..blocks.block import Block
from ..blocks.call import Call, as_program_inputs
from ..blocks.fetcher import Fetcher
from ..blocks.int8_copies import INT8_COPIES
from ..blocks.swap import Forward
from ..planning.plan import Compiled
from .flops import FlopCounter
from .step import Step

_AS_THEY_ARE = nullcontext()


def execute(
    plan: Compiled, call: Call, block: Block, options: Options, step: Step, fetcher: Fetcher | None
) -> Sequence[torch.Tensor]:
    """The artifact's flat outputs. The call's own tensors are left as they are."""
    artifact, weights = plan.artifact, block.weights
    assert artifact.program is not None
    after_use: list[Callable[[], None]] = []
    tokens = CALL_OPTIONS.set(options), CALL_LAYERS.set(weights.opaque_layers), CALL_BLOCK.set(block.live)
    try:
        with weights.looking() if fetcher is None else _AS_THEY_ARE:
            inputs = as_program_inputs(call.tensors_on_device(), weights.take(after_use, fetcher))
            step.has_moving_weights |= not weights.are_resident
            if artifact.int8_copies:
                period = step.weights_period if step.is_repeatable else None
                inputs = INT8_COPIES.substitute(
                    block.live.module, inputs, artifact.int8_copies, len(call.tensors), period
                )
            if step.launcher is None:
                return artifact.program(inputs)
            return step.launcher.run(plan, call, inputs, weights.are_resident)
    finally:
        CALL_OPTIONS.reset(tokens[0])
        CALL_LAYERS.reset(tokens[1])
        CALL_BLOCK.reset(tokens[2])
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
    flops: int
    has_same_form: bool

    @property
    def can_judge(self) -> bool:
        return all_finite(self.outputs)

    def judge(self, outputs: Sequence[torch.Tensor], call: Call, precision: str) -> Comparison:
        return compare(outputs if self.has_same_form else [], self.outputs, call.tensors, precision)


def run_reference(artifact: Artifact, call: Call, block: Block, eager: Forward, options: Options) -> Reference:
    """On copies, since blocks overwrite their inputs."""
    # Otherwise the backend's buffers and eager's would add up.
    backends.backend(artifact.backend).release_memory()
    copies = [tensor.clone() for tensor in call.tensors]
    args, kwargs = call.arguments(copies, options)
    with block.weights.looking(), FlopCounter() as counter:
        started = synchronised_clock(call.device)
        returned: Any = call_with_state(block.live.module, eager, args, kwargs)
        seconds = synchronised_clock(call.device) - started
    known = list(copies)
    form = encode(call.outcome(returned, args, kwargs), known)
    try:
        # Numbers that follow the sizes are worked out on the way.
        has_same_form = form == encode(decode(artifact.returned, known), list(copies))
    except IndexError:
        has_same_form = False
    outputs = [*(copies[index] for index in artifact.written), *known[len(copies) :]]
    return Reference(outputs, seconds, counter.total, has_same_form)
