"""What one server keeps across prompts."""

import logging
import os
import threading
from collections import Counter, deque
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from ..contract import messages
from ..store import Entry, sweep_scratch
from . import host
from .artifacts.cache import Cache
from .artifacts.history import Circumstances, History
from .artifacts.quarantine import CrashRecorder, fatal_artifacts
from .builds.circuit_breaker import CircuitBreaker
from .builds.jobs import JobList
from .builds.queue import BuildQueue
from .builds.reproducer import write_reproducer
from .builds.worker_process import Answer
from .dispatch.step_timer import StepTimer
from .failure import Failure
from .folders import choose_temp_folder
from .settings import load_settings

if TYPE_CHECKING:
    from .artifacts.artifact import Artifact
    from .diagnostics.report import RunReport
    from .dispatch.cuda_graphs import CudaGraphs

_KEPT_REPORTS = 16

log = logging.getLogger("kiln")


class Engine:
    def __init__(self, home: Path) -> None:
        """`home` is Kiln's folder in ComfyUI's user directory."""
        self.settings = load_settings(home)
        self.temp = choose_temp_folder(self.settings)
        sweep_scratch(self.temp)
        self.cache = Cache(self.settings, home, self.temp)
        self.cache.own.sweep()
        self.history = History(self.cache)
        self.outages = CircuitBreaker()
        self.pace = StepTimer()
        self.jobs = JobList()
        self.queue = BuildQueue(self)
        self.artifacts: dict[str, Artifact] = {}
        self.cuda_graphs: WeakKeyDictionary[object, CudaGraphs] = WeakKeyDictionary()
        """By model."""
        self.reports: deque[RunReport] = deque(maxlen=_KEPT_REPORTS)
        self.built_here: set[str] = set()
        self.misses: set[str] = set()
        """What `cache-only` would have had to build."""
        self.compiles = 0
        self.cache_hits = 0
        self.calls: Counter[str] = Counter(compiled=0, eager=0)
        self._warned: set[tuple[str, str]] = set()
        self._last_retry = self.history.last_retry()

        for problem in self.settings.problems:
            log.warning("Kiln: %s", problem)
        runs = self.cache.own.root / "runs"
        for entry_id, failure, stacks in fatal_artifacts(runs):
            self.history.reject(entry_id, failure)
            self.jobs.add_failed(failure)
            self.warn(failure)
            log.info("Kiln: where it died:\n%s", stacks)
        self.crash_recorder = CrashRecorder(runs)

    def status(self) -> dict[str, Any]:
        return {
            "compiles": self.compiles,
            "cache_hits": self.cache_hits,
            "calls": dict(self.calls),
            "jobs": [job.status() for job in self.jobs.all()],
            "misses": sorted(self.misses),
            "settings": {
                name: {"value": str(value) if isinstance(value, Path) else value, "origin": origin}
                for name, (value, origin) in self.settings.in_force().items()
            },
            "problems": self.settings.problems,
        }

    def note_built(self, entry: Entry) -> None:
        self.built_here.add(entry.id)
        self.compiles += "handle" in entry.meta

    def warn(self, failure: Failure) -> bool:
        """One warning for each kind of failure and backend. Every region's own is in the report and the status."""
        if (failure.backend, failure.kind) in self._warned:
            return False
        self._warned.add((failure.backend, failure.kind))
        log.warning("Kiln: %s", failure.explain())
        return True

    def write_reproducer(
        self,
        failure: Failure,
        task: messages.BuildTask,
        setup: messages.Setup,
        circumstances: Circumstances,
        hardware: dict[str, str],
        answer: Answer | None = None,
    ) -> Path | None:
        facts = {"limits": asdict(circumstances), "hardware": hardware, "comfyui": host.version()}
        places = {"cache": self.cache.own.root, "temp": self.temp}
        return write_reproducer(self.cache.own.root / "reproducers", failure, task, setup, facts, answer, places)

    def retry(self) -> int:
        """Forget every failure, so that the next run builds again. Returns how many there were."""
        self.outages.clear()
        self.pace.clear()
        self._warned.clear()
        return self.history.forget_failures()

    def notice_retry(self) -> None:
        """Follow a `kiln retry` from the command line."""
        if (latest := self.history.last_retry()) != self._last_retry:
            self._last_retry = latest
            self.retry()


_engine: Engine | None = None
_creation = threading.Lock()


def engine() -> Engine:
    global _engine
    with _creation:
        if _engine is None:
            import folder_paths

            _engine = Engine(Path(os.path.abspath(folder_paths.get_system_user_directory("kiln"))))
        return _engine
