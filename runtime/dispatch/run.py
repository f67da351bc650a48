"""One run of a model under Kiln. All that refers to the model lives here, and goes when the run ends."""

import logging
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from ... import backends
from .. import host
from ..artifacts.quarantine import CrashRecorder
from ..blocks.regions import ModelTree
from ..blocks.swap import swapped
from ..builds.progress import latest
from ..builds.request import State
from ..failure import first_line, is_device_fault
from ..options import AUTO
from ..planning.plan import Compiled, Eager
from ..shield import fault
from ..tuning.balance import Balance
from ..tuning.judge import Judge, Way
from ..tuning.rivals import try_rivals
from ..tuning.rotation import Rotation
from . import foreign_code
from .flop_share import FlopShare
from .outcome import PROBE, Journal, RunOutcome, rows_of
from .region import Dispatch, Region
from .step import Shortcuts, Step
from .tally import Tally

Result = TypeVar("Result")

_SLOWER = "real steps were slower with it than without"
_NOT_REPAID = "it runs once for each prompt, and has not taken long enough yet to repay a build"
_SHORTEST_BUILDS_S = 30.0
"""A worker's start, one build and two timings."""

log = logging.getLogger("kiln")


@dataclass(frozen=True)
class RunHeading:
    """What a run's outcome says apart from its calls."""

    title: str
    network_id: int
    model: str
    node_settings: dict[str, tuple[Any, str]]


class Run:
    def __init__(
        self,
        heading: RunHeading,
        dispatch: Dispatch,
        recorder: CrashRecorder,
        judge: Judge,
        rotation: Rotation,
        balance: Balance,
        journal: Journal,
        shortcuts: Shortcuts | None,
        share: FlopShare,
    ) -> None:
        self.subject = dispatch.subject
        self._heading, self.dispatch, self._recorder = heading, dispatch, recorder
        self._judge, self._journal, self._shortcuts = judge, journal, shortcuts
        self._rotation, self._balance = rotation, balance
        self._spent_s = self._steady_since = self._seconds = 0.0
        self._latest_calls: list[Tally] = []
        self._prompt_id = host.prompt_id()
        self._share = share
        self._tree: ModelTree | None = None
        self._regions: list[Region] = []
        self._weights_period = object()
        self.is_in_step = False

    def run_step(
        self,
        model: nn.Module,
        function: Callable[[], Result],
        workload: Hashable = None,
        *,
        is_repeatable: bool = True,
        keeps_weights: bool = False,
    ) -> Result:
        """`function` runs `model` once, and can be called again if it `is_repeatable` as far as the caller knows.

        Steps of one `workload` have the same sizes.
        With `keeps_weights`, ComfyUI changes no weight between this run's steps.
        """
        if self.subject.runs_once and self.dispatch.planner.is_frugal and not self._judge.has_earned_builds():
            return self.stand_aside(function, _NOT_REPAID, workload)
        started, before = time.perf_counter(), self._seconds
        try:
            return self._run_step(model, function, workload, is_repeatable=is_repeatable, keeps_weights=keeps_weights)
        finally:
            self._seconds = before + time.perf_counter() - started

    def has_outlived_its_builds(self) -> bool:
        """Whether calls run uncompiled for want of builds that are done by now."""
        awaited = [latest(tally.plan.awaited) for tally in self.dispatch.tallies if tally.plan.awaited]
        return all(each.has_ended for each in awaited) and any(each.state is State.DONE for each in awaited)

    def _run_step(
        self,
        model: nn.Module,
        function: Callable[[], Result],
        workload: Hashable,
        *,
        is_repeatable: bool,
        keeps_weights: bool,
    ) -> Result:
        dispatch, tree = self.dispatch, self._look_at(model)
        is_repeatable = is_repeatable and not foreign_code.is_on_modules([model])
        is_alone, epoch = dispatch.queue.running is None, dispatch.queue.changes
        key = repr((workload, is_repeatable, *dispatch.node.shaping_options))
        if aside := _reason_to_stand_aside():
            return self.stand_aside(function, aside, workload)
        if (way := self._judge.way(key, is_alone=is_alone)) is Way.ASIDE:
            return self.stand_aside(function, _SLOWER, workload)

        is_probe, is_timed = way is Way.PROBE, dispatch.node.backend == AUTO
        is_repeatable = is_repeatable and not dispatch.has_met_foreign_code
        if is_probe and is_repeatable:
            self._probe_on_the_side(key, function, epoch)
            is_probe = False
        counter = None if is_probe or tree.has_compiled_parts else self._share.counter_for(workload)
        if not (is_repeatable and keeps_weights):
            self._weights_period = object()
        step = Step(is_repeatable, is_in_eager_call=is_probe, flops=counter)
        step.weights_period = self._weights_period
        step.call_to_compare = None if is_probe else self._call_to_compare()
        is_in_rotation = step.call_to_compare is not None
        started = time.perf_counter()
        is_plain = is_repeatable and not (is_probe or is_in_rotation or tree.has_compiled_parts) and counter is None
        whole = self._shortcuts and self._shortcuts.begin_step(step, model, workload, is_plain=is_plain)
        if is_in_rotation:
            step.launcher = None
        with swapped([(model, whole)] if whole else []):
            result = self._pass(step, function)
        # The check also waits for the device, which makes the time the step's own.
        is_finite = self._checked(step, result) if step.has_unchecked_calls or is_timed else True
        seconds = time.perf_counter() - started
        has_waited_for_a_job = dispatch.node.waits and dispatch.queue.changes != epoch
        self._settle_accounts(step, 0 if has_waited_for_a_job else seconds, is_in_rotation=is_in_rotation)
        if (not is_finite and step.has_unchecked_calls) or (step.is_spoilt and step.is_repeatable):
            del result
            return self._redo(step, function, workload)

        if self._shortcuts:
            self._shortcuts.end_step(step, seconds)
        if is_probe:
            self._count_as_eager(PROBE, step.outermost_calls, workload)
        else:
            self._count(step, workload)
        # Counting FLOPs slows a step, and without the check for NaN nothing has waited for the device.
        has_waited = is_timed or (bool(step.compiled) and dispatch.compiled.checks_results)
        if not step.is_steady or counter is not None:
            self._steady_since = time.perf_counter()
            return result
        if not (is_finite and has_waited):
            return result
        is_alone = is_alone and dispatch.queue.changes == epoch
        if not step.compiled and (is_alone or not is_probe):
            self._judge.note_eager(key, step.outermost_calls, seconds, is_probe=is_probe)
        elif step.compiled and is_alone:
            self._judge.note_compiled(key, step.outermost_calls, seconds, _compiled_plans(step), _time_in_eager(step))
        return result

    def _probe_on_the_side(self, key: str, function: Callable[[], Any], epoch: int) -> None:
        """Times an uncompiled step and drops its result, so that the seed's bits do not depend on when that happens."""
        step, started = Step(is_in_eager_call=True), time.perf_counter()
        self._checked(step, self._pass(step, function))
        seconds = time.perf_counter() - started
        self._spent_s += seconds
        if self.dispatch.queue.changes == epoch:
            self._judge.note_eager(key, step.outermost_calls, seconds, is_probe=True)

    def _call_to_compare(self) -> int | None:
        """Unseen sizes go first. A run's first step takes the calls of the model's regions to be all."""
        calls = self._latest_calls
        if (turn := self._rotation.next_call(len(calls or self._regions))) is None:
            return None
        return len(calls) if any(tally.is_unseen for tally in calls) else turn

    def _settle_accounts(self, step: Step, seconds: float, *, is_in_rotation: bool) -> None:
        self._latest_calls = step.compiled
        self._spent_s += step.compared_s
        self._journal.comparisons += step.comparisons
        if is_in_rotation and step.compiled:
            self._rotation.pay(step.compared_s)
        if step.compiled:
            self._rotation.earn(max(0, seconds - step.compared_s))

    def stand_aside(self, function: Callable[[], Result], reason: str, workload: Hashable = None) -> Result:
        """Runs a step that Kiln stays out of, and counts it."""
        started, result = time.perf_counter(), function()
        self._seconds += time.perf_counter() - started
        self._count_as_eager(reason, max(1, len(self._regions)), workload)
        return result

    def _look_at(self, model: nn.Module) -> ModelTree:
        """At each step, since packs inject modules when the model loads, and even between steps."""
        if self._tree is None or not self._tree.holds():
            dispatch, self._tree = self.dispatch, ModelTree(model, self.subject)
            for gone in dispatch.kept_blocks.keys() - model.modules():
                del dispatch.kept_blocks[gone]
            modules = self._tree.regions
            self._regions = [Region(dispatch, each, f"{at} of {len(modules)}") for at, each in enumerate(modules, 1)]
            is_walked = foreign_code.is_on_modules([model, *self._tree.others])
            parts = Region.parts_of_a_walk if is_walked else Region.parts_reached_otherwise
            self._regions += [part for region in self._regions for part in parts(region)]
            dispatch.has_met_foreign_code |= foreign_code.is_on_modules([*self._tree.others, *modules])
        return self._tree

    def _pass(self, step: Step, function: Callable[[], Result]) -> Result:
        dispatch = self.dispatch
        dispatch.step, self.is_in_step = step, True
        host.follow_allocation_record()
        try:
            with (
                dispatch.queue.holding_worker() if dispatch.node.waits else nullcontext(),
                self._recorder.recording(),
                swapped((region.module, region) for region in self._regions),
                step.flops or nullcontext(),
            ):
                return function()
        except Exception as error:
            _blame_launched(step, error)
            raise
        finally:
            self.is_in_step = False
            dispatch.compiled.end_step()

    def _checked(self, step: Step, result: Any) -> bool:
        try:
            return step.check_finite(list(_tensors(result)))
        except Exception as error:
            _blame_launched(step, error)
            raise

    def _redo(self, failed: Step, function: Callable[[], Result], workload: Hashable) -> Result:
        compiled = self.dispatch.compiled
        audit = Step(is_audit=True)
        if self._shortcuts:
            self._shortcuts.forget()
        suspects = list(dict.fromkeys(failed.compiled))
        result = self._pass(audit, function)
        self._count(audit, workload)
        if not self._checked(audit, result):
            log.info("Kiln: this model gives NaN or infinite values without Kiln too.")
            compiled.checks_results = False
        elif all(isinstance(tally.plan, Compiled) for tally in suspects):
            # The fault did not come back, so none of them can be trusted.
            for tally in suspects:
                if isinstance(tally.plan, Compiled):
                    cause = "a step that used it gave NaN or infinity, and eager did not"
                    compiled.reject(tally.plan, "mismatch", "run", cause)
        for tally in suspects:
            self.dispatch.report_failure(tally)
        return result

    def _count_as_eager(self, reason: str, calls: int, workload: Hashable) -> None:
        tally = self.dispatch.tallies.unplanned(self._heading.model, Eager(reason))
        self._count(Step(eager=[tally] * calls, outermost_calls=calls), workload)

    def _count(self, step: Step, workload: Hashable) -> None:
        for tally in step.compiled:
            tally.compiled_calls += 1
        for tally in step.eager:
            tally.eager_calls += 1
        self._journal.calls.update(compiled=len(step.compiled), eager=len(step.eager))
        self._share.add(step, workload)

    def finish(self) -> None:
        dispatch, heading = self.dispatch, self._heading
        if reason := fault():
            self._count_as_eager(reason, 1, None)
        tallies = list(dispatch.tallies)
        for name in {tally.plan.artifact.backend for tally in tallies if isinstance(tally.plan, Compiled)}:
            backends.backend(name).release_memory()
        outcome = RunOutcome(
            self.subject.name,
            heading.model,
            self._prompt_id,
            rows_of(tallies, falls_back=not dispatch.node.is_strict),
            heading.node_settings,
            self._shortcuts.end_run() if self._shortcuts else "",
            self._share.value(),
            self._judge.end_run(self._seconds),
            self._steady_since,
            dispatch.node.node_id,
        )
        why = partial(_why_uncompiled, outcome)
        ledger, gain = self._journal.ledger, self._judge.gain()
        ledger.add_run(heading.network_id, heading.title, self._seconds, outcome.share(), gain, why)
        self._balance.add(saved_s=self._judge.saved_s, spent_s=self._spent_s)
        self._journal.add(outcome)
        dispatch.queue.board.end_run(dispatch.planner.address, outcome.summary)
        plans = [tally.plan for tally in sorted(tallies, key=_work, reverse=True)]
        build_s = sum(dict(row.build for row in outcome.rows if row.build).values())
        if dispatch.planner.is_thorough or self._judge.would_repay(max(build_s, _SHORTEST_BUILDS_S)):
            try_rivals(plans, on_all=dispatch.planner.tries_all)
        self._regions, self._tree, self._latest_calls = [], None, []


def _why_uncompiled(outcome: RunOutcome) -> str:
    return outcome.summary().partition("\n")[2] or outcome.headline()


def _blame_launched(step: Step, error: Exception) -> None:
    """After such a fault nothing runs on the device any more, so no comparison can narrow the suspects down."""
    if is_device_fault(error):
        for plan in {plan.artifact: plan for plan in step.launched}.values():
            plan.candidate.quarantine(plan.artifact, first_line(error))
        step.launched.clear()


def _work(tally: Tally) -> int:
    return tally.flops * (tally.compiled_calls + tally.eager_calls)


def _compiled_plans(step: Step) -> list[Compiled]:
    return [tally.plan for tally in dict.fromkeys(step.compiled) if isinstance(tally.plan, Compiled)]


def _time_in_eager(step: Step) -> float | None:
    """Of its compiled regions. On a GPU, launches overlap with kernels, so their times do not add up to a step's."""
    if any(plan.candidate.config.device.type != "cpu" for plan in _compiled_plans(step)):
        return None
    return sum(tally.verification.eager_s for tally in step.compiled if tally.verification)


def _reason_to_stand_aside() -> str | None:
    if torch.is_grad_enabled():
        return "gradients are on, as in training"
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return "autocast is on"
    if host.has_global_hooks():
        return "a hook is registered for all modules"
    return None


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)
