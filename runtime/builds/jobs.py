"""Work for the worker. An order is what a region needs; each attempt at it is a job."""

import os
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ...backends import Recipe
from ...contract.messages import BuildTask, Request, Setup
from ...store import Entry, Key
from ..artifacts.history import Circumstances
from ..failure import Failure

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
    id: str = field(default_factory=lambda: os.urandom(6).hex())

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
            if len(self._jobs) > _KEPT_JOBS and self._jobs[0].state not in ("queued", "running"):
                self._jobs.popleft()
        return job

    def add_failed(self, failure: Failure) -> None:
        job = Job(failure.backend, failure.region)
        job.fail(failure)
        self.add(job)

    def all(self) -> list[Job]:
        with self._lock:
            return list(self._jobs)


@dataclass(frozen=True)
class Attempt:
    key: Key
    recipe: Recipe
    task: BuildTask


@dataclass(eq=False)
class BuildRequest:
    name: str
    """Equal for orders that ask for the same thing."""
    request: Request
    backend: str
    setup: Setup
    circumstances: Circumstances
    job: Job
    rungs: list[Attempt] = field(default_factory=list)
    """The attempts still to make, in turn."""
    known: set[str] = field(default_factory=set)
    """The entries that were in the store already, and did not serve."""
    why: str = ""
    """What changed since an earlier build of this region."""
    to_time: Entry | None = None
    """The artifact to time, once no rung is left."""
    wants_timing: bool = False
    is_spare: bool = False
    """Another backend serves the region already, so this can wait for an idle moment."""
    position: str = ""
    node_id: str | None = None

    waited: bool = False
    cancelled: bool = False
    spent_s: float = 0.0
    failure: Failure | None = None
    """The first one, which later rungs would only obscure."""
    queued_at: float = field(default_factory=time.monotonic)
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def uses_device_memory(self) -> bool:
        return self.request["device"] != "cpu"
