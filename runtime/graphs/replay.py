"""Runs whole steps without the model's Python. On a card, each is one graph.

Every run writes its own step down. From earlier runs it takes only the program and the graph of an equal tape, so
nothing that has changed between two runs can be missed.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ...contract import Uncompilable
from ...contract.comparison import all_finite, compare
from ...contract.values import decode, encode
from .. import host
from ..dispatch.region import Dispatch
from ..dispatch.step import Step
from ..failure import first_line, is_device_fault
from ..planning.plan import Compiled
from ..shield import Original
from .cuda_graphs import CALL_BYTES_PER_INPUT_BYTE, CudaGraphs
from .memory import KeptProgram, ModelMemory
from .recorder import MOVING_WEIGHTS, OTHER_CODE, Recorder
from .rehearsals import lack_of_rehearsal
from .whole_step import PATCHED, Arguments, LastModel, WholeStep, write_down

DEVICE_BOUND = "the device bounds the step, not the host"
_MOST_KINDS = 4
"""In one run. A sampler may take turns between prompts of several lengths."""
_ATTEMPTS = 2
"""At writing one kind of step down in one run, since that slows the step."""
_PASSING = (OTHER_CODE, MOVING_WEIGHTS, PATCHED)
"""Refusals that say nothing about the next run."""


@dataclass
class _Written:
    whole: WholeStep
    kept: KeptProgram
    step: Step
    """The one that was written down, whose counts stand for the replayed ones."""
    plans: list[object]


class Replay:
    """Takes the place of the model's forward in those steps of one run that the host bounds."""

    def __init__(
        self, dispatch: Dispatch, memory: ModelMemory, last_model: LastModel, graphs: CudaGraphs | None
    ) -> None:
        self._dispatch, self._memory, self._last_model = dispatch, memory, last_model
        self._graphs = graphs
        self._written: dict[Hashable, _Written] = {}
        self._attempts: Counter[Hashable] = Counter()
        self.steps = self.launches = 0
        self.obstacle = self.obstacle_to_graph = ""
        self.last_replayed: KeptProgram | None = None
        """The program that the latest step ran without a graph."""

    def forget(self) -> None:
        self._written.clear()
        self._memory.forget_programs()

    def run(self, model: nn.Module, forward: Original, /, *args: Any, **kwargs: Any) -> Any:
        step, forward.is_strict = self._dispatch.step, self._dispatch.node.is_strict
        in_regions = partial(forward, *args, **kwargs)
        if step.outermost_calls:
            return in_regions()
        try:
            arguments = Arguments(args, kwargs)
        except (Uncompilable, RecursionError) as reason:
            self.obstacle = f"of the model's arguments, {reason}"
            return in_regions()
        step.surroundings = self._dispatch.compiled.look_around()
        written = self._written.get(arguments.kind)
        if written is None or not _holds(written, step):
            self._written.pop(arguments.kind, None)
            return self._write_down(model, arguments, in_regions)
        # Graphs of its blocks would only hold memory.
        step.launcher = None
        if not written.kept.is_compared:
            result = in_regions()
            self._compare(written, arguments, result)
            return result
        host.check_interrupt()
        step.launched += written.whole.plans
        if (outputs := self._launch(written, arguments)) is None:
            return in_regions()
        step.compiled += written.step.compiled
        step.eager += written.step.eager
        step.outermost_calls, step.is_replayed = written.step.outermost_calls, True
        step.has_unchecked_calls = self._dispatch.compiled.checks_results
        self.steps += 1
        return decode(written.whole.returned, outputs)

    def _write_down(self, model: nn.Module, arguments: Arguments, in_regions: partial[Any]) -> Any:
        step, kind = self._dispatch.step, arguments.kind
        if kind not in self._attempts and (refusal := self._memory.recall_refusal(kind)):
            self.obstacle, self._attempts[kind] = refusal, _ATTEMPTS
        if kind not in self._attempts and len(self._attempts) >= _MOST_KINDS:
            self.obstacle = "the model's arguments keep changing"
            return in_regions()
        if self._attempts[kind] >= _ATTEMPTS or not arguments.tensors:
            return in_regions()
        self._attempts[kind] += 1
        recorders: list[Recorder] = []

        def run(recorder: Recorder) -> Any:
            step.launcher, step.is_steady = recorder, False
            recorders.append(recorder)
            return in_regions()

        result, whole = write_down(self._last_model.watch(model), arguments, arguments.tensors[0].device, run)
        step.launcher = None
        if not (step.is_repeatable and 0 < recorders[0].calls == len(step.compiled)):
            whole = whole if isinstance(whole, str) else OTHER_CODE
        if isinstance(whole, str):
            self.obstacle = whole
            if self._attempts[kind] == _ATTEMPTS and whole not in _PASSING:
                self._memory.note_refusal(kind, whole)
        else:
            self._written[kind] = _Written(whole, self._memory.program_for(whole), step, _plans(step))
        return result

    def _compare(self, written: _Written, arguments: Arguments, result: Any) -> None:
        """On other inputs than those that it was written down with."""
        self._dispatch.step.is_steady = False
        expected: list[torch.Tensor] = []
        has_same_form = encode(result, expected) == written.whole.returned
        if not all_finite(expected) or (outputs := self._launch(written, arguments)) is None:
            return
        written.kept.is_compared = has_same_form and compare(outputs, expected, []).acceptable
        if not written.kept.is_compared:
            self._give_up(arguments, "a replay gave another result than the model")

    def _launch(self, written: _Written, arguments: Arguments) -> Sequence[torch.Tensor] | None:
        """None if the regions must run this step after all. They can tell which artifact is at fault, if one is."""
        with written.whole.tensors(arguments) as tensors:
            if tensors is None:
                self.obstacle = MOVING_WEIGHTS
                return None
            graphs, kept, copied = self._graphs, written.kept, written.whole.copied
            key = graphs and graphs.key(kept.program, host.arithmetic_settings(), tensors[copied:])
            if graphs and key and (outputs := graphs.replay(key, tensors[:copied])) is not None:
                self.launches += 1
                kept.launches = (kept.launches or 0) + 1
                return outputs
            try:
                outputs = kept.program(tensors)
            except RuntimeError as error:
                if is_device_fault(error):
                    raise
                self._give_up(arguments, f"a replay failed: {first_line(error)}")
                return None
            self.last_replayed = kept
            if graphs and key and kept.is_host_bound is not None:
                self._record(graphs, key, written, tensors, outputs)
            return outputs

    def _record(
        self,
        graphs: CudaGraphs,
        key: Any,
        written: _Written,
        tensors: list[torch.Tensor],
        outputs: Sequence[torch.Tensor],
    ) -> None:
        whole, kept = written.whole, written.kept
        if not kept.is_host_bound:
            self.obstacle_to_graph = DEVICE_BOUND
        elif graphs.is_due(key, kept.patience):
            need = whole.peak_bytes() + CALL_BYTES_PER_INPUT_BYTE * whole.largest_call_bytes
            inputs, weights = tensors[: whole.copied], tensors[whole.copied :]
            obstacle = lack_of_rehearsal(self._dispatch, whole.plans, whole.tape, need)
            self.obstacle_to_graph = obstacle or graphs.record(key, kept.program, inputs, weights, outputs, need)
            self._dispatch.step.is_steady = False
            if not self.obstacle_to_graph:
                kept.note_recording()

    def _give_up(self, arguments: Arguments, reason: str) -> None:
        self.obstacle, self._attempts[arguments.kind] = reason, _ATTEMPTS
        self._memory.note_refusal(arguments.kind, reason)
        del self._written[arguments.kind]


def _plans(step: Step) -> list[object]:
    return [tally.plan for tally in dict.fromkeys((*step.compiled, *step.eager))]


def _holds(written: _Written, step: Step) -> bool:
    if written.step.surroundings is not step.surroundings or _plans(written.step) != written.plans:
        return False
    plans: list[Compiled] = written.whole.plans
    return not any(plan.artifact.guards.code_miss() for plan in plans) and written.whole.holds()
