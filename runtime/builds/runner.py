"""Carries out a request's next job in the worker, and books the result."""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from ... import __version__, backends
from ...contract import digest, messages
from ...store import StoreError
from ...watchdog import Limits, Usage
from .. import host
from ..artifacts.cache import Cache
from ..artifacts.history import History
from ..artifacts.library import Library
from ..failure import BUG_ADVICE, Failure, first_line
from .circuit_breaker import CircuitBreaker, is_general
from .failure_log import FailureLog
from .progress import progress_text
from .request import Attempt, BuildRequest, JobResult
from .worker_process import BEFORE_COMPILER, Answer, WorkerProcess, automatic_memory_cap

_PROGRESS_EVERY_S = 0.5
_Kind = JobResult.Kind

log = logging.getLogger("kiln")


class JobRunner:
    """Used by one thread at a time. It uses up a request's attempts, and leaves its state to the queue."""

    def __init__(
        self,
        cache: Cache,
        library: Library,
        history: History,
        breaker: CircuitBreaker,
        failures: FailureLog,
        temp: Path,
    ) -> None:
        self._cache, self._library, self._history = cache, library, history
        self._breaker, self._failures, self._temp = breaker, failures, temp
        self._worker: WorkerProcess | None = None
        self._shown_at = 0.0

    def stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()

    def run(self, request: BuildRequest, must_stop: Callable[[], bool]) -> JobResult:
        if request.to_time is not None:
            return self._time(request, must_stop)
        if outage := self._breaker.of(request.backend, request.circumstances):
            return JobResult(_Kind.DROPPED, outage)
        if (claim := self._cache.own.claim(request.attempts[0].key)) is None:
            return JobResult(_Kind.BLOCKED)
        with claim:
            return self._build(request, request.attempts[0], must_stop)

    def book_error(self, request: BuildRequest, error: Exception) -> JobResult:
        """For an exception in the server's own code. Until a retry or a restart, no run asks for this again."""
        job = request.job
        failure = Failure("unavailable", request.backend, job.region, job.stage, first_line(error), BUG_ADVICE)
        for attempt in request.attempts:
            self._history.note_failure(attempt.key, None, failure, request.circumstances)
        if request.to_time is not None:
            self._history.note_failure(request.to_time.key, "timing", failure, request.circumstances)
        request.attempts = []
        return JobResult(_Kind.FAILED, failure)

    def _build(self, request: BuildRequest, attempt: Attempt, must_stop: Callable[[], bool]) -> JobResult:
        # Another server may have been quicker, or a request for a call that differs in what the block does not read.
        if any(map(request.is_served_by, self._cache.lookup(attempt.key))):
            return JobResult(_Kind.DONE)
        share = attempt.recipe.share / sum(later.recipe.share for later in request.attempts)
        deadline_s = max(1.0, (request.circumstances.timeout_s - request.spent_s) * share)
        answer = self._in_worker(request, attempt.task, deadline_s, must_stop)
        if answer.kind == "cancelled":
            return JobResult(_Kind.INTERRUPTED)
        if answer.kind is not None:
            return self._book_failure(request, attempt, answer, answer.kind)
        try:
            return self._publish(request, attempt, answer)
        except StoreError as error:
            answer.stage, answer.cause = "publish", str(error)
            return self._book_failure(request, attempt, answer, "disk")

    def _time(self, request: BuildRequest, must_stop: Callable[[], bool]) -> JobResult:
        entry = request.to_time
        assert entry is not None
        if self._history.speedup(entry) is not None:
            return JobResult(_Kind.DONE)
        task: messages.TimingTask = {
            "request": request.call,
            "backend": request.backend,
            "handle": entry.meta["handle"],
        }
        answer = self._in_worker(request, task, request.circumstances.timeout_s, must_stop)
        if answer.kind == "cancelled":
            return JobResult(_Kind.INTERRUPTED)
        if answer.kind is None:
            self._history.note_speedup(entry, answer.record["eager_s"] / answer.record["compiled_s"])
            return JobResult(_Kind.DONE)
        failure = Failure(answer.kind, request.backend, request.job.region, answer.stage, answer.cause)
        self._history.note_failure(entry.key, "timing", failure, request.circumstances)
        self._failures.warn(failure)
        return JobResult(_Kind.FAILED, failure)

    def _in_worker(
        self,
        request: BuildRequest,
        task: messages.BuildTask | messages.TimingTask,
        deadline_s: float,
        must_stop: Callable[[], bool],
    ) -> Answer:
        job, started = request.job, time.monotonic()
        job.state, job.stage, job.waiting = "running", "start", ""
        try:
            worker = self._worker_for(request)
            job.pid = worker.pid
            answer = worker.run(
                task,
                Limits(deadline_s, self._memory_cap(request), request.circumstances.stall_s),
                artifact=request.to_time.path if request.to_time else None,
                cancelled=must_stop,
                on_progress=partial(self._show_progress, request, deadline_s),
            )
        except OSError as error:
            cause = f"no files could be written in {self._temp}: {error.strerror or error}"
            answer = Answer(self._temp, "start", kind="disk", cause=cause)
        job.stage, job.elapsed_s = answer.stage, round(time.monotonic() - started, 1)
        if answer.kind == "cancelled":
            # A killed worker of low priority can take seconds to go, and the job must not be listed as ended before.
            self.stop_worker()
        else:
            request.spent_s += job.elapsed_s
        return answer

    def _memory_cap(self, request: BuildRequest) -> int:
        if not request.circumstances.memory_is_automatic:
            return request.circumstances.memory_bytes
        # A warm worker's own memory is not free, and yet it counts towards the cap.
        return automatic_memory_cap() + (self._worker.idle_bytes if self._worker else 0)

    def _worker_for(self, request: BuildRequest) -> WorkerProcess:
        worker, is_waited = self._worker, request.is_waited
        # A process cannot raise its priority again.
        if worker is None or not worker.alive or worker.setup != request.setup or (worker.low_priority and is_waited):
            self.stop_worker()
            backend_cache = self._cache.own.root / "backends"
            worker = WorkerProcess(request.setup, self._temp, low_priority=not is_waited, backend_cache=backend_cache)
            self._worker = worker
        return worker

    def _show_progress(self, request: BuildRequest, deadline_s: float, stage: str, usage: Usage) -> None:
        job = request.job
        job.stage, job.elapsed_s, job.memory_bytes = stage, round(usage.elapsed_s, 1), usage.memory_bytes
        if time.monotonic() - self._shown_at >= _PROGRESS_EVERY_S:
            self._shown_at = time.monotonic()
            host.show_on_node(request.node_id, progress_text(request, deadline_s, usage))

    def _publish(self, request: BuildRequest, attempt: Attempt, answer: Answer) -> JobResult:
        record = answer.record
        meta = {**record, "kiln": __version__, "why": request.why, "build_s": request.spent_s}
        entry = self._cache.own.publish(attempt.key, digest(record["guards"]), answer.folder / messages.ARTIFACT, meta)
        self._library.note_built(entry)
        self._breaker.note_success(request.backend)
        if "handle" not in record:
            return JobResult(_Kind.DONE)
        log.info("Kiln: built %s with %s in %.0f s.", request.job.region, request.backend, request.job.elapsed_s)
        return JobResult(_Kind.DONE, built=entry)

    def _book_failure(self, request: BuildRequest, attempt: Attempt, answer: Answer, kind: str) -> JobResult:
        device, circumstances = torch.device(request.call["device"]), request.circumstances
        hardware = backends.backend(request.backend).key_parts(device, attempt.task["target"])
        failure = Failure(kind, request.backend, request.job.region, answer.stage, answer.cause)
        failure = self._failures.with_reproducer(failure, attempt.task, request.setup, circumstances, hardware, answer)
        # Another recipe cannot help with what happened before the compiler ran. Other sizes might.
        before_compiler = answer.stage in BEFORE_COMPILER
        if is_general(failure):
            request.attempts = []
        else:
            left = request.attempts[1:]
            request.attempts = [later for later in left if not (before_compiler and later.key == attempt.key)]
            recipe = None if before_compiler else attempt.recipe.name
            self._history.note_failure(attempt.key, recipe, failure, circumstances)
        if not request.attempts:
            first = request.failure or failure
            self._breaker.note_failure(failure if is_general(failure) else first, circumstances)
            self._failures.warn(first)
        # Whatever broke the build may have left the worker in a bad state.
        if kind != "compiler":
            self.stop_worker()
        return JobResult(_Kind.FAILED, failure)
