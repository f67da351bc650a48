"""Runs whole steps without the model's Python, where the host would be their bottleneck. On a GPU each is one graph."""

import logging
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from ...contract import Uncompilable
from ...contract.comparison import all_finite, compare
from ...contract.values import decode, encode
from .. import host
from ..artifacts.artifact import Artifact
from ..blocks.swap import Forward
from ..failure import first_line
from ..planning.plan import Compiled
from .cuda_graphs import CudaGraphs, is_host_bound
from .region import Dispatch
from .step import Step
from .tape import Recorder
from .whole_step import Arguments, WholeStep, write_down

_KINDS_KEPT = 4
"""A sampler may take turns between prompts of several lengths."""
_ATTEMPTS = 2
"""At writing one kind of step down in one run, since that slows the step."""

KeptSteps = dict[Hashable, tuple[WholeStep, list[Artifact]]]
"""By the kind of arguments, each with the artifacts that it calls, in their order."""

log = logging.getLogger("kiln")


class Replay:
    """Takes the place of the model's forward in the steps of one run in which no other code takes part.

    The first step of each kind goes through the regions, whose plans and counts then stand for the replayed ones.
    """

    def __init__(self, dispatch: Dispatch, kept: KeptSteps, graphs: CudaGraphs | None) -> None:
        self._dispatch, self._kept, self._graphs = dispatch, kept, graphs
        self._patterns: dict[Hashable, Step] = {}
        self._attempts: Counter[Hashable] = Counter()
        self.steps = 0

    def forget(self) -> None:
        self._kept.clear()
        self._patterns.clear()

    def run(self, model: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = self._dispatch.step
        try:
            arguments = None if step.outermost_calls else Arguments(args, kwargs)
        except (Uncompilable, RecursionError):
            arguments = None
        if arguments is None:
            return forward(*args, **kwargs)
        kind = arguments.kind
        artifacts = self._artifacts(pattern) if (pattern := self._patterns.get(kind)) else None
        whole, called = self._kept.get(kind, (None, None))
        if (
            whole is not None
            and artifacts is not None
            and not (called == artifacts and whole.holds(step.surroundings or {}))
        ):
            del self._kept[kind]
            whole = None
        if whole is not None:
            # Graphs of its blocks would only hold memory.
            step.launcher = None
        if pattern is None or artifacts is None:
            result = forward(*args, **kwargs)
        elif whole is None:
            result = self._write_down(model, arguments, artifacts, lambda: forward(*args, **kwargs))
        elif not whole.is_compared:
            result = forward(*args, **kwargs)
            self._compare(whole, arguments, result)
        elif (outputs := self._replay(whole, arguments, pattern)) is not None:
            return decode(whole.returned, outputs)
        else:
            result = forward(*args, **kwargs)
        if len(self._patterns) < _KINDS_KEPT or kind in self._patterns:
            self._patterns[kind] = step
        return result

    def _artifacts(self, pattern: Step) -> list[Artifact] | None:
        """Those that a step like this one calls, if they are all still good and replaying them would pay."""
        step = self._dispatch.step
        if pattern.eager or not pattern.compiled or not pattern.is_repeatable:
            return None
        step.surroundings = step.surroundings or self._dispatch.compiled.look_around()
        artifacts = {}
        for tally in dict.fromkeys(pattern.compiled):
            if not isinstance(plan := tally.plan, Compiled) or tally.verification is None or plan.artifact.calls_back:
                return None
            if not plan.artifact.takes_stored_weights:
                return None
            if plan.candidate.config.device.type != "cpu" and not (self._graphs and plan.is_recordable):
                return None
            artifacts[tally] = plan.artifact
        flops = sum(tally.flops for tally in pattern.compiled) / len(pattern.compiled)
        if not is_host_bound(flops, _device(pattern)):
            return None
        if any(artifact.guards.code_miss() for artifact in set(artifacts.values())):
            return None
        return list(map(artifacts.__getitem__, pattern.compiled))

    def _write_down(self, model: nn.Module, arguments: Arguments, artifacts: list[Artifact], forward: Forward) -> Any:
        step, kind = self._dispatch.step, arguments.kind
        if self._attempts[kind] >= _ATTEMPTS:
            return forward()
        self._attempts[kind] += 1

        def run(recorder: Recorder) -> Any:
            step.launcher, step.is_steady = recorder, False
            return forward()

        result, whole = write_down(model, arguments, _device(self._patterns[kind]), run)
        step.launcher = None
        if isinstance(whole, str):
            log.debug("Kiln: a step cannot be replayed whole, since %s.", whole)
        elif self._artifacts(step) == artifacts:
            self._kept[kind] = whole, artifacts
            if len(self._kept) > _KINDS_KEPT:
                del self._kept[next(iter(self._kept))]
        return result

    def _compare(self, whole: WholeStep, arguments: Arguments, result: Any) -> None:
        self._dispatch.step.is_steady = False
        expected: list[torch.Tensor] = []
        has_same_form = encode(result, expected) == whole.returned
        if not all_finite(expected) or (outputs := self._launch(whole, arguments, None)) is None:
            return
        whole.is_compared = has_same_form and compare(outputs, expected, []).acceptable
        if not whole.is_compared:
            self._give_up(arguments, "a replay gave another result than the model")

    def _replay(self, whole: WholeStep, arguments: Arguments, pattern: Step) -> Any:
        step = self._dispatch.step
        host.check_interrupt()
        step.launched += [tally.plan for tally in dict.fromkeys(pattern.compiled) if isinstance(tally.plan, Compiled)]
        if (outputs := self._launch(whole, arguments, self._graphs)) is not None:
            step.compiled += pattern.compiled
            step.outermost_calls = pattern.outermost_calls
            step.has_unchecked_calls = self._dispatch.compiled.checks_results
            self.steps += 1
        return outputs

    def _launch(self, whole: WholeStep, arguments: Arguments, graphs: CudaGraphs | None) -> Any:
        """None if the regions must run this step after all. They can tell which artifact is at fault, if one is."""
        try:
            with whole.tensors(arguments) as tensors:
                if tensors is None:
                    return None
                if graphs is None:
                    return whole.program(tensors)
                return graphs.run(whole.program, None, tensors, len(whole.inputs_used), sightings=1)
        except Exception as error:
            if isinstance(error, host.Interrupt) or host.is_device_fault(error):
                raise
            self._give_up(arguments, f"a replay failed: {first_line(error)}")
            return None

    def _give_up(self, arguments: Arguments, reason: str) -> None:
        log.info("Kiln: steps are not replayed whole, since %s.", reason)
        self._attempts[arguments.kind] = _ATTEMPTS
        del self._kept[arguments.kind]


def _device(pattern: Step) -> torch.device:
    plan = pattern.compiled[0].plan
    assert isinstance(plan, Compiled)
    return plan.candidate.config.device
