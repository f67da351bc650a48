"""Runs the queue's jobs, one at a time, on a thread that lives only while there is work."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

from .queue import POLL_S, BuildQueue
from .request import JobRequest, JobResult

_WARM_WHILE_WAITING_S = 10.0

log = logging.getLogger("kiln")


class Runner(Protocol):
    def run(self, request: JobRequest, must_stop: Callable[[], bool]) -> JobResult: ...
    def book_error(self, request: JobRequest, error: Exception) -> JobResult: ...
    def stop_worker(self) -> None: ...
    def leave_device(self) -> None: ...


class BuildThread:
    def __init__(self, queue: BuildQueue, runner: Runner) -> None:
        self._queue, self._runner = queue, runner
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._worker = threading.Lock()
        """Held by whoever may have a worker process."""
        self._busy_at = 0.0
        self._has_worker = self._is_woken = self._is_closed = False
        queue.on_work = self._wake

    @contextlib.contextmanager
    def standing_still(self) -> Iterator[None]:
        """Wait for the running job and end the queue's worker, so that the caller's own worker is the only one."""
        with self._worker:
            self._runner.stop_worker()
            yield

    def close(self) -> None:
        self._is_closed = True
        self._cancel_all()
        if (thread := self._thread) is not None:
            thread.join()

    def _cancel_all(self) -> None:
        for request in self._queue.open_requests():
            self._queue.cancel_request(request)

    def _wake(self) -> None:
        with self._starting:
            self._is_woken = True
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._work, name="kiln-builds", daemon=True)
                self._thread.start()

    def _work(self) -> None:
        while True:
            self._is_woken = False
            try:
                if self._work_once():
                    continue
            except Exception:
                # The queue cannot tell what may run. Its requests must end all the same, and the next run asks anew.
                log.exception("Kiln: the build queue stumbled, and cancels its builds.")
                self._cancel_all()
            is_needed = self._has_worker or bool(self._queue.open_requests())
            with self._starting:
                if not (is_needed or self._is_woken):
                    self._thread = None
                    return
            time.sleep(POLL_S)

    def _work_once(self) -> bool:
        if self._is_closed:
            self._cancel_all()
        if not self._worker.acquire(blocking=False):
            for waiting in self._queue.open_requests():
                self._queue.note_waiting(waiting, "the doctor has the worker")
            return False
        try:
            if (request := self._queue.start_next()) is not None:
                self._has_worker = True
                self._run(request)
            elif not self._keeps_worker():
                self._has_worker = False
                self._runner.stop_worker()
            elif not self._queue.is_held:
                self._runner.leave_device()
        finally:
            self._worker.release()
        return request is not None

    def _run(self, request: JobRequest) -> None:
        try:
            try:
                result = self._runner.run(request, partial(self._queue.must_stop, request))
            except Exception as error:
                log.exception("Kiln: a build went wrong in the server.")
                result = self._runner.book_error(request, error)
                self._runner.stop_worker()
            self._queue.finish(request, result)
        except BaseException:
            self._queue.abandon(request)
            raise
        if result.kind is not JobResult.Kind.BLOCKED:
            self._busy_at = time.monotonic()

    def _keeps_worker(self) -> bool:
        if self._queue.is_held and not self._is_closed:
            return True
        is_soon_needed = not all(request.uses_device_memory for request in self._queue.open_requests())
        return is_soon_needed and time.monotonic() - self._busy_at < _WARM_WHILE_WAITING_S
