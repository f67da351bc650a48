"""The list of jobs that users see. A job is one attempt at a build, one trial or one timing."""

import os
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ..failure import Failure

STATES = ("queued", "running", "done", "failed", "cancelled", "dropped")
_KEPT_JOBS = 500


@dataclass
class Job:
    backend: str
    region: str
    recipe: str = ""
    stage: str = "queue"
    state: str = "queued"
    pid: int | None = None
    waiting: str = ""
    """Why a queued job has not started."""
    elapsed_s: float = 0.0
    memory_bytes: int = 0
    failure: Failure | None = None
    reason: str = ""
    """Why a dropped job was never tried."""
    id: str = field(default_factory=lambda: os.urandom(6).hex())

    @property
    def is_open(self) -> bool:
        return self.state in ("queued", "running")

    def fail(self, failure: Failure) -> None:
        self.failure, self.stage, self.state = failure, failure.stage, "failed"

    def status(self) -> dict[str, Any]:
        stage, _, compiler_pass = self.stage.partition(": ")
        failure = self.failure and {
            "kind": self.failure.kind,
            "message": self.failure.explain(),
            "cause": self.failure.cause,
            "advice": self.failure.remedy,
            "reproducer": self.failure.reproducer or None,
        }
        return {**vars(self), "stage": stage, "pass": compiler_pass, "failure": failure}


class JobList:
    """Ended jobs stay listed for a while."""

    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()
        self._lock = threading.Lock()

    def add(self, job: Job) -> Job:
        with self._lock:
            self._jobs.append(job)
            if len(self._jobs) > _KEPT_JOBS and not self._jobs[0].is_open:
                self._jobs.popleft()
        return job

    def add_failed(self, failure: Failure) -> None:
        job = Job(failure.backend, failure.region)
        job.fail(failure)
        self.add(job)

    def remove_failed(self) -> list[Failure]:
        """Dropped jobs go with them, since a failure was their reason."""
        with self._lock:
            failures = [job.failure for job in self._jobs if job.failure is not None]
            self._jobs = deque(job for job in self._jobs if job.failure is None and job.state != "dropped")
        return failures

    def all(self) -> list[Job]:
        with self._lock:
            return list(self._jobs)
