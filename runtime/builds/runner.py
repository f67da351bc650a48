"""Carries out an order's next job in the worker, and books the result."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from ... import __version__, backends
from ...contract import digest, messages
from ...store import StoreError
from ...watchdog import Limits, Usage
from .. import host
from ..failure import Failure
from .circuit_breaker import is_general
from .jobs import Attempt, BuildRequest, Job
from .progress import progress_text
from .worker_process import BEFORE_COMPILER, Answer, WorkerProcess, automatic_memory_cap

if TYPE_CHECKING:
    from ..engine import Engine

_PROGRESS_EVERY_S = 0.5

log = logging.getLogger("kiln")


class JobRunner:
    """Used by the queue's thread alone."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._worker: WorkerProcess | None = None
        self._shown_at = 0.0

    def stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()

    def build(self, order: BuildRequest, interrupted: Callable[[], bool]) -> None:
        """Try the first rung. Afterwards `order.rungs` holds what is left to try."""
        engine, rung = self._engine, order.rungs[0]
        if outage := engine.outages.of(order.backend, order.circumstances):
            order.failure, order.rungs, order.job.state = order.failure or outage, [], "cancelled"
            return
        if built := [entry for entry in engine.cache.lookup(rung.key) if entry.id not in order.known]:
            # Another server was quicker, or an order for a call with other options.
            order.known.update(entry.id for entry in built)
            if any("handle" in entry.meta for entry in built):
                order.job.state, order.rungs, order.failure = "done", [], None
                return
        share = rung.recipe.share / sum(later.recipe.share for later in order.rungs)
        deadline_s = max(1.0, (order.circumstances.timeout_s - order.spent_s) * share)
        answer = self._run(order, rung.task, deadline_s, interrupted)
        if answer.kind is None:
            self._publish(order, rung, answer)
        if answer.kind == "cancelled":
            self.replace_job(order).state = "cancelled"
        elif answer.kind is not None:
            self._book_failure(order, rung, answer, answer.kind)

    def time(self, order: BuildRequest, interrupted: Callable[[], bool], was_quiet: Callable[[], bool]) -> None:
        """Afterwards `order.to_time` is None, unless the timing was disturbed."""
        entry = order.to_time
        assert entry is not None
        task: messages.TimingTask = {"request": order.request, "backend": order.backend, "handle": entry.meta["handle"]}
        answer = self._run(order, task, order.circumstances.timeout_s, interrupted)
        if answer.kind == "cancelled" or (answer.kind is None and not was_quiet()):
            self.replace_job(order).state = "cancelled"
            return
        if answer.kind is None:
            self._engine.history.note_speedup(entry, answer.record["eager_s"] / answer.record["compiled_s"])
            order.job.state = "done"
        else:
            order.failure = Failure(answer.kind, order.backend, order.request["region"], answer.stage, answer.cause)
            self._engine.history.note_failure(entry.key, "timing", order.failure, order.circumstances)
            self._engine.warn(order.failure)
            order.job.fail(order.failure)
        order.to_time = None

    def replace_job(self, order: BuildRequest) -> Job:
        """List the order's next job, if it has one, before the caller ends the one returned: no gap may look idle."""
        ended = order.job
        if not order.cancelled and (order.rungs or order.to_time):
            recipe = order.rungs[0].recipe.name if order.rungs else "timing"
            order.job = self._engine.jobs.add(Job(order.backend, ended.region, recipe))
        return ended

    def _run(
        self,
        order: BuildRequest,
        task: messages.BuildTask | messages.TimingTask,
        deadline_s: float,
        interrupted: Callable[[], bool],
    ) -> Answer:
        job, started = order.job, time.monotonic()
        job.state, job.stage, job.waiting = "running", "start", ""
        try:
            worker = self._worker_for(order)
            job.pid = worker.pid
            answer = worker.run(
                task,
                Limits(deadline_s, self._memory_cap(order), order.circumstances.stall_s),
                artifact=order.to_time.path if order.to_time else None,
                cancelled=interrupted,
                on_progress=partial(self._show_progress, order, deadline_s),
            )
        except OSError as error:
            cause = f"no files could be written in {self._engine.temp}: {error.strerror or error}"
            answer = Answer(self._engine.temp, "start", kind="disk", cause=cause)
        job.stage, job.elapsed_s = answer.stage, round(time.monotonic() - started, 1)
        if answer.kind == "cancelled":
            # A killed worker of low priority can take seconds to go, and the job must not be listed as ended before.
            self.stop_worker()
        else:
            order.spent_s += job.elapsed_s
        return answer

    def _memory_cap(self, order: BuildRequest) -> int:
        if not order.circumstances.memory_is_automatic:
            return order.circumstances.memory_bytes
        # A warm worker's own memory is not free, and yet it counts towards the cap.
        return automatic_memory_cap() + (self._worker.idle_bytes if self._worker else 0)

    def _worker_for(self, order: BuildRequest) -> WorkerProcess:
        worker = self._worker
        # A process cannot raise its priority again.
        if worker is None or not worker.alive or worker.setup != order.setup or (worker.low_priority and order.waited):
            self.stop_worker()
            backend_cache = self._engine.cache.own.root / "backends"
            worker = WorkerProcess(
                order.setup, self._engine.temp, low_priority=not order.waited, backend_cache=backend_cache
            )
            self._worker = worker
        return worker

    def _show_progress(self, order: BuildRequest, deadline_s: float, stage: str, usage: Usage) -> None:
        job = order.job
        job.stage, job.elapsed_s, job.memory_bytes = stage, round(usage.elapsed_s, 1), usage.memory_bytes
        if time.monotonic() - self._shown_at >= _PROGRESS_EVERY_S:
            self._shown_at = time.monotonic()
            host.show_on_node(order.node_id, progress_text(order, deadline_s, usage))

    def _publish(self, order: BuildRequest, rung: Attempt, answer: Answer) -> None:
        engine, record = self._engine, answer.record
        meta = {**record, "kiln": __version__, "why": order.why, "build_s": order.spent_s}
        try:
            entry = engine.cache.own.publish(
                rung.key, digest(record["guards"]), answer.folder / messages.ARTIFACT, meta
            )
        except StoreError as error:
            answer.kind, answer.stage, answer.cause = "disk", "publish", str(error)
            return
        engine.note_built(entry)
        engine.outages.note_success(order.backend)
        order.rungs, order.failure = [], None
        if "handle" in record:
            log.info("Kiln: built %s with %s in %.0f s.", order.job.region, order.backend, order.job.elapsed_s)
            if order.wants_timing:
                order.to_time = entry
                order.queued_at = time.monotonic()
        self.replace_job(order).state = "done"

    def _book_failure(self, order: BuildRequest, rung: Attempt, answer: Answer, kind: str) -> None:
        engine = self._engine
        failure = Failure(kind, order.backend, order.request["region"], answer.stage, answer.cause)
        hardware = backends.backend(order.backend).key_parts(torch.device(order.request["device"]), rung.task["target"])
        folder = engine.write_reproducer(failure, rung.task, order.setup, order.circumstances, hardware, answer)
        failure = replace(failure, reproducer=str(folder or ""))
        order.failure = order.failure or failure
        # Another recipe cannot help with what happened before the compiler ran. Other sizes might.
        before_compiler = answer.stage in BEFORE_COMPILER
        if is_general(failure):
            order.rungs = []
        else:
            order.rungs = [later for later in order.rungs[1:] if not (before_compiler and later.key == rung.key)]
            engine.history.note_failure(
                rung.key, None if before_compiler else rung.recipe.name, failure, order.circumstances
            )
        if not order.rungs:
            engine.outages.note_failure(failure if is_general(failure) else order.failure, order.circumstances)
            engine.warn(order.failure)
        # Whatever broke the build may have left the worker in a bad state.
        if kind != "compiler":
            self.stop_worker()
        self.replace_job(order).fail(failure)
