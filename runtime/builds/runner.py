"""Carries out a request's next job in the worker, and books the result."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ... import __version__, backends
from ...contract import digest, messages
from ...store import Entry, Key, StoreError
from ...watchdog import Limits, Usage, available_memory
from ..artifacts.cache import Cache
from ..artifacts.history import History
from ..artifacts.library import Library
from ..failure import BUG_ADVICE, Failure, first_line
from .circuit_breaker import CircuitBreaker, is_general
from .failure_log import FailureLog
from .kinds import WITHOUT_CARD, Attempt, BuildRequest, RehearsalRequest, RunRequest, TimingRequest, TrialRequest
from .progress import progress_text
from .request import JobRequest, JobResult
from .worker_process import BEFORE_COMPILER, Answer, WorkerProcess, automatic_memory_cap, setup_for

_PROGRESS_EVERY_S = 0.5
_SAME_ON_CARD = ("timeout", "stalled", "memory", "disk")
"""The failures of a build without the card that one on the card would only repeat."""
_ON_CARD_ADVICE = "Kiln builds it on the card instead."
_NO_GRAPH_ADVICE = "Only small models gain much from a graph."
_ALLOCATOR_ADVICE = "Starting ComfyUI with --disable-cuda-malloc may help."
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
        self._workers: dict[bool, WorkerProcess] = {}
        """By whether they work without the card. Only one has a task at any time."""
        self._short_of_memory: set[str] = set()
        self._shown_at = 0.0
        self.on_progress: Callable[[JobRequest, str], None] = lambda *_: None
        self.on_time_spent: Callable[[float], None] = lambda _: None

    def stop_worker(self) -> None:
        for is_without_card in list(self._workers):
            self._stop(is_without_card)

    def leave_device(self) -> None:
        """End the worker that holds memory on a GPU, if there is one."""
        if (worker := self._workers.get(False)) and not worker.setup["arguments"].get("cpu"):
            self._stop(False)

    def automatic_cap(self) -> int:
        """A warm worker's own memory is not free, and yet it counts towards the cap. Any thread may ask."""
        return automatic_memory_cap() + sum(worker.idle_bytes for worker in list(self._workers.values()))

    def run(self, request: JobRequest, must_stop: Callable[[], bool]) -> JobResult:
        if isinstance(request, RehearsalRequest):
            return self._rehearse(request, must_stop)
        if isinstance(request, TrialRequest):
            return self._try(request, must_stop)
        if isinstance(request, TimingRequest):
            return self._time(request, must_stop)
        assert isinstance(request, BuildRequest)
        if outage := self._breaker.of(request.backend, request.circumstances):
            return JobResult(_Kind.DROPPED, outage)
        if (claim := self._cache.own.claim(request.attempts[0].key)) is None:
            return JobResult(_Kind.BLOCKED)
        with claim:
            return self._build(request, request.attempts[0], must_stop)

    def book_error(self, request: JobRequest, error: Exception) -> JobResult:
        """For an exception in the server's own code. Until a retry or a restart, no run asks for this again."""
        job = request.job
        failure = Failure("unavailable", request.backend, job.region, job.stage, first_line(error), BUG_ADVICE)
        if isinstance(request, BuildRequest):
            for attempt in request.attempts:
                self._history.note_failure(attempt.key, None, failure, request.circumstances)
            request.attempts = []
        elif isinstance(request, RunRequest):
            self._history.note_failure(request.entry.key, request.name_in_history, failure, request.circumstances)
        return JobResult(_Kind.FAILED, failure)

    def _build(self, request: BuildRequest, attempt: Attempt, must_stop: Callable[[], bool]) -> JobResult:
        # Another server may have been quicker, or a request for a call that differs in what the block does not read.
        entries = (entry for key in (attempt.key, *request.other_keys) for entry in self._cache.lookup(key))
        if any(map(request.is_served_by, entries)):
            return JobResult(_Kind.DONE)
        share = attempt.recipe.share / sum(later.recipe.share for later in request.attempts)
        deadline_s = max(1.0, (request.circumstances.timeout_s - request.spent_s) * share)
        answer = self._in_worker(request, attempt.task, deadline_s, must_stop)
        if answer.kind == "cancelled":
            return JobResult(_Kind.INTERRUPTED)
        if request.is_optional and (answer.kind == "compiler" or "declined" in answer.record):
            # The build that counts must find out for itself, so nothing is kept.
            return JobResult(_Kind.DONE)
        if answer.kind is not None:
            return self._book_failure(request, attempt, answer, answer.kind)
        try:
            return self._publish(request, attempt, answer)
        except StoreError as error:
            answer.stage, answer.cause = "publish", str(error)
            return self._book_failure(request, attempt, answer, "disk")

    def _try(self, request: TrialRequest, must_stop: Callable[[], bool]) -> JobResult:
        entry = request.entry
        if not self._history.awaits_trial(entry):
            return JobResult(_Kind.DONE, built=entry)
        if not entry.path.exists():
            # It has left the cache while it waited, and the next run builds it again.
            return JobResult(_Kind.DONE)
        task: messages.TrialTask = {
            **_task_for(request, entry),
            "trial": entry.meta["trial"],
            "precision": entry.key.parts["precision"],
        }
        answer = self._in_worker(request, task, request.circumstances.timeout_s, must_stop)
        if answer.kind == "cancelled":
            return JobResult(_Kind.INTERRUPTED)
        if answer.kind is None:
            self._history.note_trial(entry)
            return JobResult(_Kind.DONE, built=entry)
        self._stop(False)
        failure = Failure(answer.kind, request.backend, request.job.region, answer.stage, answer.cause, _ON_CARD_ADVICE)
        # A build on the card would need more memory still, and the lack may pass.
        if answer.kind == "memory" and entry.id not in self._short_of_memory:
            self._short_of_memory.add(entry.id)
            return JobResult(_Kind.FAILED, replace(failure, advice="Kiln tries it again at the next run."))
        self._note_need_of_card(entry.key, failure, request)
        return JobResult(_Kind.FAILED, failure)

    def _rehearse(self, request: RehearsalRequest, must_stop: Callable[[], bool]) -> JobResult:
        entry, rehearsal = request.entry, request.rehearsal
        are_present = all(each.path.exists() for each in rehearsal.entries)
        if self._history.is_rehearsed(entry, request.name_in_history) or not are_present:
            return JobResult(_Kind.DONE)
        task: messages.RehearsalTask = {
            "tape": rehearsal.tape,
            "device": request.call["device"],
            "artifacts": [(each.key.parts["backend"], each.meta["handle"]) for each in rehearsal.entries],
        }
        answer = self._in_worker(request, task, request.circumstances.timeout_s, must_stop)
        if answer.kind == "cancelled":
            return JobResult(_Kind.INTERRUPTED)
        if answer.kind is None:
            self._history.note_rehearsal(entry, request.name_in_history)
            return JobResult(_Kind.DONE)
        self._stop(False)
        may_be_the_allocator = answer.kind == "crash" and request.setup.get("allocator") == "cudaMallocAsync"
        advice = _ALLOCATOR_ADVICE if may_be_the_allocator else _NO_GRAPH_ADVICE
        failure = Failure(answer.kind, request.backend, request.job.region, "rehearsal", answer.cause, advice)
        # A lack of memory may pass, and the next run asks again.
        if answer.kind != "memory":
            self._history.note_failure(entry.key, request.name_in_history, failure, request.circumstances)
        self._failures.warn(failure)
        return JobResult(_Kind.FAILED, failure)

    def _note_need_of_card(self, key: Key, failure: Failure, request: JobRequest) -> None:
        log.info("Kiln: %s is built on the card, as it failed without it: %s", failure.region, failure.cause)
        self._history.note_failure(key, WITHOUT_CARD, failure, request.circumstances)

    def _time(self, request: TimingRequest, must_stop: Callable[[], bool]) -> JobResult:
        entry = request.entry
        if self._history.speedup(entry) is not None:
            return JobResult(_Kind.DONE)
        task: messages.TimingTask = {
            **_task_for(request, entry),
            "shares_weights": request.trial_plan is not None,
        }
        answer = self._in_worker(request, task, request.circumstances.timeout_s, must_stop)
        if answer.kind == "cancelled":
            return JobResult(_Kind.INTERRUPTED)
        if answer.kind is None:
            self._history.note_speedup(entry, answer.record["eager_s"] / answer.record["compiled_s"])
            return JobResult(_Kind.DONE, built=entry)
        failure = Failure(answer.kind, request.backend, request.job.region, answer.stage, answer.cause)
        # A lack of VRAM may pass, whatever the worker's limits are.
        if not (answer.kind == "memory" and request.is_for_gpu):
            self._history.note_failure(entry.key, request.name_in_history, failure, request.circumstances)
        self._failures.warn(failure)
        return JobResult(_Kind.FAILED, failure)

    def _in_worker(
        self,
        request: JobRequest,
        task: messages.BuildTask | messages.TrialTask | messages.TimingTask | messages.RehearsalTask,
        deadline_s: float,
        must_stop: Callable[[], bool],
    ) -> Answer:
        job, started = request.job, time.monotonic()
        job.state, job.stage, job.waiting = "running", "start", ""
        try:
            worker = self._worker_for(request, setup_for(task, request.setup))
            job.pid = worker.pid
            answer = worker.run(
                task,
                Limits(deadline_s, self._memory_cap(request, worker), request.circumstances.stall_s),
                artifacts=[entry.path for entry in request.artifacts],
                cancelled=must_stop,
                on_progress=partial(self._show_progress, request, deadline_s),
            )
        except OSError as error:
            cause = f"no files could be written in {self._temp}: {error.strerror or error}"
            answer = Answer(self._temp, "start", kind="disk", cause=cause)
        job.stage, job.elapsed_s = answer.stage, round(time.monotonic() - started, 1)
        self.on_time_spent(max(0.0, job.elapsed_s - answer.starved_s))
        if answer.kind == "cancelled":
            # A killed worker of low priority can take seconds to go, and the job must not be listed as ended before.
            self.stop_worker()
        else:
            request.spent_s += max(0.0, job.elapsed_s - answer.starved_s)
        return answer

    def _memory_cap(self, request: JobRequest, worker: WorkerProcess) -> int:
        if not request.circumstances.memory_is_automatic:
            return request.circumstances.memory_bytes
        # A job that could not wait for more gets the rest too, as far as it needs it.
        fitting = min(request.least_ram_bytes, available_memory() + worker.idle_bytes)
        return max(automatic_memory_cap() + worker.idle_bytes, fitting)

    def _worker_for(self, request: JobRequest, setup: messages.Setup) -> WorkerProcess:
        is_without_card, is_waited = "card" in setup, request.is_waited
        # A sampler that waits needs both kinds in turn, and one that runs needs the card for itself.
        if is_without_card and not is_waited:
            self.leave_device()
        if (
            other := self._workers.get(not is_without_card)
        ) and self.automatic_cap() - other.idle_bytes < request.least_ram_bytes:
            self._stop(not is_without_card)
        worker = self._workers.get(is_without_card)
        # A process cannot raise its priority again, and a build in the background must give way to a sampler.
        is_misplaced = worker is not None and worker.low_priority == is_waited and (is_waited or request.compiles)
        if worker is None or not worker.alive or worker.setup != setup or is_misplaced:
            self._stop(is_without_card)
            worker = WorkerProcess(setup, self._temp, low_priority=not is_waited)
            self._workers[is_without_card] = worker
        return worker

    def _stop(self, is_without_card: bool) -> None:
        if (worker := self._workers.pop(is_without_card, None)) is not None:
            worker.close()

    def _show_progress(self, request: JobRequest, deadline_s: float, stage: str, usage: Usage) -> None:
        job = request.job
        job.stage, job.elapsed_s, job.memory_bytes = stage, round(usage.elapsed_s, 1), usage.memory_bytes
        if time.monotonic() - self._shown_at >= _PROGRESS_EVERY_S:
            self._shown_at = time.monotonic()
            self.on_progress(request, progress_text(request, deadline_s, usage))

    def _publish(self, request: BuildRequest, attempt: Attempt, answer: Answer) -> JobResult:
        record = answer.record
        meta = {**record, "kiln": __version__, "why": request.why, "build_s": request.spent_s}
        if (earlier := request.failure) is not None:
            meta["second_choice"] = f"its first build, with {earlier.backend}, failed ({earlier.kind})"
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
        # Whatever broke the build may have left the worker in a bad state.
        if kind != "compiler":
            self.stop_worker()
        may_need_card = attempt.is_without_card and kind not in _SAME_ON_CARD
        if may_need_card and not attempt.task["target"]:
            failure = replace(failure, advice=_ON_CARD_ADVICE)
            self._note_need_of_card(attempt.key, failure, request)
            request.attempts = [attempt.on_card(), *request.attempts[1:]]
            return JobResult(_Kind.FAILED, failure, falls_back=True)
        # Another recipe cannot help with what happened before the compiler ran. Other sizes might.
        before_compiler = answer.stage in BEFORE_COMPILER
        if is_general(failure):
            request.attempts = []
        else:
            left = request.attempts[1:]
            request.attempts = [later for later in left if not (before_compiler and later.key == attempt.key)]
            recipe = WITHOUT_CARD if may_need_card else None if before_compiler else attempt.recipe.name
            self._history.note_failure(attempt.key, recipe, failure, circumstances)
        if not request.attempts:
            first = request.failure or failure
            self._breaker.note_failure(failure if is_general(failure) else first, circumstances)
            self._failures.warn(first)
        return JobResult(_Kind.FAILED, failure)


def _task_for(request: JobRequest, entry: Entry) -> messages.ArtifactTask:
    return {
        "request": request.call,
        "backend": request.backend,
        "handle": entry.meta["handle"],
        "int8_copies": entry.meta.get("int8_copies", []),
    }
