"""One sampler run of a model under Kiln. All that refers to the model lives here, and goes when the run ends."""

import logging
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from ... import backends
from ...contract.comparison import all_finite
from .. import host
from ..blocks.block import Block
from ..blocks.regions import find_regions
from ..blocks.swap import swapped
from ..diagnostics.report import RunReport
from ..engine import Engine
from ..failure import Failure, KilnError
from ..options import AUTO, NodeOptions
from ..planning.plan import Plan
from ..planning.planner import Planner
from .cuda_graphs import CudaGraphs
from .region import Region

Result = TypeVar("Result")

log = logging.getLogger("kiln")


@dataclass
class Step:
    """One pass through the model. Its calls are counted once its result is known to be used."""

    compiled: list[Plan] = field(default_factory=list)
    eager: list[Plan] = field(default_factory=list)
    is_audit: bool = False
    """Every artifact is compared with eager, and eager's result is used."""
    is_in_eager_call: bool = False
    is_steady: bool = True
    """No artifact was new to it, so its time means something."""


class Run:
    def __init__(
        self,
        engine: Engine,
        choices: NodeOptions,
        model: nn.Module,
        *,
        may_unload: bool = True,
        kept_blocks: dict[nn.Module, Block] | None = None,
    ) -> None:
        """`may_unload` is false once a sampler is under way, as its models must then stay where they are.

        `kept_blocks` carries the blocks' descriptions from run to run. On a GPU, making them takes as long as a step.
        """
        self.kept_blocks = {} if kept_blocks is None else kept_blocks
        self.engine, self.choices, self.model = engine, choices, model
        engine.notice_retry()
        engine.queue.before_sampling(may_unload=may_unload)
        self.router = Planner(engine, choices)
        self.cuda_graphs, self._why_no_graphs = self._cuda_graphs()
        modules = find_regions(model)
        for gone in self.kept_blocks.keys() - model.modules():
            del self.kept_blocks[gone]
        self._regions = [Region(self, module, f"{index} of {len(modules)}") for index, module in enumerate(modules, 1)]
        self._routes: dict[Hashable, dict[object, list[Plan]]] = {}
        self._detours: dict[tuple[str, str], Plan] = {}
        self._checks_results = True
        self.step = Step()
        self.is_in_step = False

    def _cuda_graphs(self) -> tuple[CudaGraphs | None, str]:
        """The model's graphs, or what stands in their way if they were asked for."""
        is_wanted = self.choices.options is not None and self.choices.options.effort == "high" and host.has_cuda()
        obstacle = host.obstacle_to_cuda_graphs() if is_wanted else ""
        if is_wanted and not obstacle:
            return self.engine.cuda_graphs.setdefault(self.model, CudaGraphs()), ""
        self.engine.cuda_graphs.pop(self.model, None)
        return None, obstacle

    def routes_of(self, block_digest: str, weights: Hashable) -> dict[object, list[Plan]]:
        """Equal blocks share their routes."""
        return self._routes.setdefault((block_digest, weights), {})

    def detour(self, region: str, reason: str) -> Plan:
        """The route of calls that cannot even be described to the worker."""
        if (region, reason) not in self._detours:
            self._detours[region, reason] = Plan(region, reason=reason, descends=True)
        return self._detours[region, reason]

    def detour_after(self, region: str, error: Exception) -> Plan:
        """The route of calls that Kiln's own code stumbled over."""
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        if (region, cause) not in self._detours:
            advice = "This is a bug in Kiln. Please report it with the traceback from ComfyUI's log."
            failure = Failure("unavailable", self.choices.backend, region, "dispatch", cause, advice)
            if self.engine.warn(failure):
                log.info("Kiln: where that happened:", exc_info=error)
            self._detours[region, cause] = Plan(region, reason=failure.explain(), failure=failure)
        return self._detours[region, cause]

    def reject(self, route: Plan, kind: str, stage: str, cause: str) -> None:
        artifact, supply = route.artifact, route.supply
        assert artifact is not None and supply is not None
        failure = supply.reject(artifact, kind, stage, cause)
        for other in self._all_routes():
            if other.artifact is artifact:
                other.fall_back(failure.explain(), failure)

    def report_failure(self, route: Plan) -> None:
        if (failure := route.failure) is None:
            return
        if self.engine.warn(failure) and failure.stage == "probe":
            self.engine.jobs.add_failed(failure)
        if self.choices.on_failure == "error":
            raise KilnError(f"Kiln: {failure.explain(falls_back=False)}")

    def run_step(
        self, function: Callable[[], Result], workload: Hashable = None, *, aside: str | None = None
    ) -> Result:
        """`function` runs the model once and can be called again. With a reason in `aside`, Kiln stays out of it."""
        is_paced = workload is not None and self.choices.backend == AUTO
        workload = workload, self.choices.options
        aside = aside or _reason_to_stand_aside() or (self.engine.pace.reason_for_eager(workload) if is_paced else None)
        started = time.perf_counter()
        if aside:
            result = function()
            self._count(Step(eager=[self.detour(type(self.model).__name__, aside)] * len(self._regions)))
            if is_paced and _is_finite(result):
                self.engine.pace.note_eager_step(workload, time.perf_counter() - started)
            return result

        step = Step()
        result = self._pass(step, function)
        if step.compiled and self._checks_results and not _is_finite(result):
            del result
            return self._redo(step, function)
        self._count(step)
        is_recording = self.cuda_graphs is not None and self.cuda_graphs.end_step()
        if is_paced and step.is_steady and step.compiled and not is_recording:
            self.engine.pace.note_compiled_step(workload, time.perf_counter() - started, _time_in_eager(step))
        return result

    def _pass(self, step: Step, function: Callable[[], Result]) -> Result:
        self.step, self.is_in_step = step, True
        try:
            with (
                self.engine.queue.holding_worker() if self.choices.waits else nullcontext(),
                self.engine.crash_recorder.recording(),
                swapped((region.module, region) for region in self._regions),
            ):
                return function()
        finally:
            self.is_in_step = False

    def _redo(self, failed: Step, function: Callable[[], Result]) -> Result:
        audit = Step(is_audit=True)
        result = self._pass(audit, function)
        self._count(audit)
        suspects = list(dict.fromkeys(failed.compiled))
        if not _is_finite(result):
            log.info("Kiln: this model gives NaN or infinite values without Kiln too.")
            self._checks_results = False
        elif all(route.artifact is not None for route in suspects):
            # The fault did not come back, so none of them can be trusted.
            for route in suspects:
                if route.artifact is not None:
                    self.reject(route, "mismatch", "run", "a step that used it gave NaN or infinity, and eager did not")
        for route in suspects:
            self.report_failure(route)
        return result

    def _count(self, step: Step) -> None:
        for route in step.compiled:
            route.compiled_calls += 1
        for route in step.eager:
            route.eager_calls += 1
        self.engine.calls.update(compiled=len(step.compiled), eager=len(step.eager))

    def _all_routes(self) -> Iterator[Plan]:
        for by_call in self._routes.values():
            for routes in by_call.values():
                yield from routes
        yield from self._detours.values()

    def finish(self) -> None:
        routes = list(self._all_routes())
        for name in {route.supply.offer.name for route in routes if route.supply}:
            backends.backend(name).release_memory()
        note = self._why_no_graphs if self.cuda_graphs is None else self.cuda_graphs.end_run()
        report = RunReport.of(type(self.model).__name__, routes, self.choices.in_force(self.engine.settings), note)
        for reason in report.reasons() - {reason for earlier in self.engine.reports for reason in earlier.reasons()}:
            log.info("Kiln: part of %s ran uncompiled: %s.", report.model, reason)
        self.engine.reports.append(report)
        host.show_on_node(self.choices.node_id, report.summary())
        # Regions point back at the run, and a cycle would keep the model alive until the next collection.
        self._regions.clear()


def _time_in_eager(step: Step) -> float | None:
    """Of its compiled regions. On a GPU, launches overlap with kernels, so their times do not add up to a step's."""
    if any(route.supply and route.supply.offer.device.type != "cpu" for route in step.compiled):
        return None
    return sum(route.verification.eager_s for route in step.compiled if route.verification)


def _reason_to_stand_aside() -> str | None:
    if torch.is_grad_enabled():
        return "gradients are on, as in training"
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return "autocast is on"
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "a hook is registered for all modules"
    return None


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)


def _is_finite(result: Any) -> bool:
    return all_finite(list(_tensors(result)))
