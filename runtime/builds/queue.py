"""Decides which request runs when, and is the only code that changes a request's state. It starts no thread."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

import torch

from ...store import Entry, Key
from ..artifacts.cache import GB
from .board import Board
from .jobs import JobList
from .kinds import BuildRequest, TimingRequest, TrialRequest
from .progress import waiting_text
from .request import JobRequest, JobResult, Priority, State

POLL_S = 0.05
_CANCEL_GRACE_S = 1.0
_ASK_AGAIN_S = 0.2
RAM_PATIENCE_S = 600.0
"""After so long a job starts with the RAM that there is, so that it ends or says what it lacks."""
_Kind = JobResult.Kind

log = logging.getLogger("kiln")


class Server(Protocol):
    """What the queue asks of ComfyUI. The package `host` is one."""

    def is_idle(self) -> bool: ...
    def check_interrupt(self) -> None: ...
    def show_on_node(self, address: str | None, text: str) -> None: ...
    def free_device_bytes(self, device: torch.device) -> int: ...
    def make_room(self, device: torch.device, size: int) -> None: ...
    def empty_device_cache(self) -> None: ...
    def ask_to_unload_models(self) -> None: ...


class BuildQueue:
    def __init__(
        self,
        jobs: JobList,
        server: Server,
        turn_after_s: float,
        clock: Callable[[], float] = time.monotonic,
        ram_cap: Callable[[], float] = lambda: math.inf,
    ) -> None:
        """`ram_cap` gives the bytes that a worker would be allowed now, where the owner has set no limit."""
        self._ram_cap = ram_cap
        self._jobs, self._server, self._turn_after_s, self._clock = jobs, server, turn_after_s, clock
        self._lock = threading.RLock()
        self.board = Board(lambda address, text: server.show_on_node(address, text))
        self._requests: dict[str, JobRequest] = {}
        """By name, those that have not ended. One that is being cancelled has left, so that it can be asked anew."""
        self._ask_again_at: dict[JobRequest, float] = {}
        self._holds = 0
        self._turn_is_owed = self._was_on_device = False
        self._unload_asked_for: JobRequest | None = None
        self.running: JobRequest | None = None
        self.changes = 0
        """Rises whenever a job starts or ends, so that a step can tell whether it had the machine to itself."""
        self.on_work: Callable[[], None] = lambda: None
        """Called whenever there is something for `start_next`."""

    def submit(self, request: JobRequest) -> JobRequest:
        """Returns the request that stands for this one: itself, or an equal one that came before."""
        with self._lock:
            if self.board.is_stopped(request.address):
                request.state = State.CANCELLED
                request.ended.set()
                return request
            placed = self._requests.setdefault(request.name, request)
            if placed is request:
                request.since = self._clock()
                self._jobs.add(request.job)
            placed.priority = min(placed.priority, request.priority)
            placed.wants_timing |= request.wants_timing
            self.board.add(placed, request.address)
        self.on_work()
        return placed

    def open_requests(self) -> list[JobRequest]:
        with self._lock:
            return list(self._requests.values())

    def requested_keys(self) -> list[Key]:
        builds = (request for request in self.open_requests() if isinstance(request, BuildRequest))
        return [attempt.key for build in builds for attempt in build.attempts[:1]]

    @property
    def is_held(self) -> bool:
        return self._holds > 0

    @contextlib.contextmanager
    def holding_worker(self) -> Iterator[None]:
        """Keep the worker warm and free, as a sampler is about to wait for more builds."""
        with self._lock:
            self._holds += 1
        try:
            yield
        finally:
            with self._lock:
                self._holds -= 1

    def promote(self, request: JobRequest) -> None:
        """A sampler is about to wait for it."""
        with self._lock:
            request.priority = Priority.WAITED

    def wait(self, request: JobRequest, *, is_the_runs_own: bool = True) -> None:
        """Pause the sampler until this request ends. ComfyUI's Cancel cancels it, and all that its run asked for."""
        try:
            if request.is_for_gpu:
                self._server.empty_device_cache()
            self.promote(request)
            while not request.ended.wait(POLL_S):
                self._server.check_interrupt()
                self.on_work()
        except BaseException:
            if is_the_runs_own and request.address is not None:
                self.cancel_all(request.address)
            self.cancel_request(request)
            request.ended.wait(_CANCEL_GRACE_S)
            raise

    def cancel(self, job_id: str) -> bool:
        """Whether such a job was queued or running."""
        with self._lock:
            found = [
                request for request in (*self._requests.values(), self.running) if request and request.job.id == job_id
            ]
            for request in found:
                self.cancel_request(request)
        return bool(found)

    def cancel_all(self, address: str) -> int | None:
        """All jobs of one model, and those that its run would still ask for. None if there is no such model."""
        with self._lock:
            if (requests := self.board.stop(address)) is None:
                return None
            for request in requests:
                self.cancel_request(request)
        return len(requests)

    def cancel_under(self, prefix: str) -> None:
        """As `cancel_all`, for each model whose address starts so."""
        for card in self.board.cards():
            if card["id"].startswith(prefix):
                self.cancel_all(card["id"])

    def cancel_request(self, request: JobRequest) -> None:
        with self._lock:
            if request.twin is not None and not request.has_ended:
                self.cancel_request(request.twin)
            if request.state is State.RUNNING:
                request.state = State.CANCELLING
                del self._requests[request.name]
            elif request.state in (State.QUEUED, State.BLOCKED):
                self._end(request, State.CANCELLED)

    def take_turn(self) -> list[JobRequest]:
        """The overdue requests that an idle queue never ran, for a sampler to wait for before it starts.

        A spare one is never worth holding up a prompt.
        """
        with self._lock:
            waiting = [each for each in self._requests.values() if each.needs_idle and not self._waits_for_ram(each)]
            overdue = [each for each in waiting if self._is_overdue(each) and each.priority is not Priority.SPARE]
            # A timing is not worth a build's work. No other build starts until the next sampler has given this turn.
            is_building = self.running is not None and not self.running.needs_idle
            self._turn_is_owed = bool(overdue) and is_building
            if is_building:
                return []
            # Starting a worker takes longer than a trial, so those that are not due yet come along.
            trials = [each for each in waiting if isinstance(each, TrialRequest)] if overdue else []
            # Timings are short too. Builds take one turn each, so that no prompt waits for all of them.
            timings = [each for each in overdue if isinstance(each, TimingRequest)]
            return [*trials, *timings, *[each for each in overdue if each.compiles][:1]]

    def before_sampling(self, *, may_unload: bool) -> None:
        """Give overdue requests their turn, and then clear the device for the sampler."""
        with self.holding_worker():
            for request in self.take_turn():
                log.info("Kiln: %s takes its turn on the device before this sampler run.", request.job.region)
                self._give_turn(request, may_unload=may_unload)
                while not request.compiles and request.sequel:
                    self._give_turn(request := request.sequel, may_unload=may_unload)
        while (running := self.running) and running.uses_device_memory and not running.is_waited:
            self._server.check_interrupt()
            time.sleep(POLL_S)

    def start_next(self) -> JobRequest | None:
        """The request whose job is to run now, if any may. Its result goes to `finish`."""
        with self._lock:
            for request in sorted(self._requests.values(), key=self._rank):
                if request.state is State.BLOCKED and self._clock() < self._ask_again_at[request]:
                    continue
                if reason := self._reason_to_wait(request):
                    self.note_waiting(request, reason)
                    continue
                request.state, self.running = State.RUNNING, request
                self._was_on_device = request.uses_device_memory
                # Nothing looks at the others until this job ends, and their reasons would go stale.
                for other in self._requests.values():
                    other.job.waiting = other.job.waiting if other.state is State.BLOCKED else ""
                self.changes += 1
                return request
        return None

    def must_stop(self, request: JobRequest) -> bool:
        """Whether the running job has to give way."""
        with self._lock:
            if request.state is State.CANCELLING:
                return True
            if request.is_waited:
                return False
            waited = [each for each in self._requests.values() if each.is_waited and each.state is State.QUEUED]
        # A timing that shares the machine with a prompt is worth nothing.
        return any(each.compiles for each in waited) or (request.needs_idle and not self._server.is_idle())

    def finish(self, request: JobRequest, result: JobResult) -> None:
        with self._lock:
            self.running, job = None, request.job
            self.changes += 1
            if result.kind is _Kind.DONE:
                request.failure = None
                # Listed before the build ends, so that no gap looks idle.
                if result.built and request.state is State.RUNNING and (sequel := request.after(result.built)):
                    request.sequel = self.submit(sequel)
                if result.built and isinstance(request, BuildRequest) and request.state is State.RUNNING:
                    self._submit_guesses(request, result.built)
                job.state = "done"
                self._end(request, State.DONE)
                return
            if not result.falls_back:
                request.failure = request.failure or result.failure
            goes_on = result.kind in (_Kind.INTERRUPTED, _Kind.BLOCKED) or (
                result.kind is _Kind.FAILED and request.has_another_try
            )
            if goes_on and request.state is State.RUNNING:
                self._requeue(request, result)
            if result.failure is not None and result.kind is _Kind.DROPPED:
                job.state, job.reason = "dropped", f"{result.failure.region} failed before it: {result.failure.cause}"
            elif result.failure is not None:
                job.fail(result.failure)
            elif job is not request.job:
                job.state = "cancelled"
            if request.state is State.RUNNING and isinstance(request, BuildRequest) and (fallback := request.fallback):
                fallback.failure, fallback.work = request.failure, request.work
                request.sequel = self.submit(fallback)
            if request.state in (State.RUNNING, State.CANCELLING):
                self._end(request, State.FAILED if request.state is State.RUNNING else State.CANCELLED)

    def abandon(self, request: JobRequest) -> None:
        """End it whatever its state, after an exception that left no result."""
        with self._lock:
            if self.running is request:
                self.running = None
            if not request.ended.is_set():
                self._end(request, State.FAILED if request.failure else State.CANCELLED)

    def note_waiting(self, request: JobRequest, reason: str) -> None:
        if request.job.waiting != reason:
            request.job.waiting = reason
            self.board.note(request, waiting_text(request))

    def _submit_guesses(self, request: BuildRequest, built: Entry) -> None:
        for guess in request.guesses:
            if not guess.is_served_by(built):
                guess.address, guess.priority, guess.wants_timing = (
                    request.address,
                    Priority.SPARE,
                    request.wants_timing,
                )
                self.submit(guess)

    def _give_turn(self, request: JobRequest, *, may_unload: bool) -> None:
        device = torch.device(request.call["device"])
        if request.uses_device_memory and may_unload and not request.ended.is_set():
            self._server.empty_device_cache()
            if self._server.free_device_bytes(device) < request.device_bytes:
                self._server.make_room(device, request.device_bytes)
        self.wait(request, is_the_runs_own=False)

    def _rank(self, request: JobRequest) -> tuple[int, int, int]:
        """Trials and timings are short, and their artifacts are of no use until they are done.

        A trial needs another worker than a build, though. So trials gather until one is due, and then all run.
        """
        if isinstance(request, TrialRequest) and not (self._was_on_device or self._is_overdue(request)):
            return request.priority, 2, 0
        return request.priority, int(request.compiles), -request.work

    def _requeue(self, request: JobRequest, result: JobResult) -> None:
        if result.kind is _Kind.BLOCKED:
            request.state, self._ask_again_at[request] = State.BLOCKED, self._clock() + _ASK_AGAIN_S
            self.note_waiting(request, "another server is building it")
        else:
            request.state, request.job = State.QUEUED, self._jobs.add(request.next_job())

    def _is_overdue(self, request: JobRequest) -> bool:
        return self._clock() - request.since >= self._turn_after_s

    def _waits_for_ram(self, request: JobRequest) -> bool:
        is_patient = request.circumstances.memory_is_automatic and self._clock() - request.since < RAM_PATIENCE_S
        return is_patient and self._ram_cap() < request.least_ram_bytes

    def _reason_to_wait(self, request: JobRequest) -> str | None:
        if request.is_waited:
            return None
        if self._holds:
            return "a sampler is waiting for other builds"
        if not self._server.is_idle():
            if isinstance(request, TimingRequest):
                return "timings are taken between prompts"
            if request.uses_device_memory:
                return "the sampler has the GPU"
            if self._turn_is_owed and any(each.needs_idle for each in self._requests.values()):
                return "trials and timings take their turn first, at the next sampler run"
            if request.priority is Priority.SPARE and not self._is_overdue(request):
                return "its block is served already, so this is tried between prompts"
        device = torch.device(request.call["device"])
        if request.uses_device_memory and self._server.free_device_bytes(device) < request.device_bytes:
            if request.may_unload_models and self._is_overdue(request) and self._unload_asked_for is not request:
                self._unload_asked_for = request
                log.info("Kiln: unloading models to make room for a build of %s.", request.job.region)
                self._server.ask_to_unload_models()
            return "too little VRAM is free"
        if self._waits_for_ram(request):
            return f"too little RAM is free for a worker of {request.least_ram_bytes / GB:.1f} GB"
        return None

    def _end(self, request: JobRequest, state: State) -> None:
        if self._requests.get(request.name) is request:
            del self._requests[request.name]
        self._ask_again_at.pop(request, None)
        request.state, request.job.waiting = state, ""
        if request.job.is_open:
            request.job.state = "cancelled"
        self.board.note(request)
        request.ended.set()
