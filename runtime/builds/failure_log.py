"""Tells users of failures: one warning for each kind, a failed job for each, and a reproducer where one helps."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

from ...contract import messages
from .. import host
from ..artifacts.history import Circumstances
from ..failure import Failure
from .jobs import JobList
from .reproducer import write_reproducer
from .worker_process import Answer

log = logging.getLogger("kiln")


class FailureLog:
    def __init__(self, jobs: JobList, cache_root: Path, temp: Path) -> None:
        self._jobs = jobs
        self._places = {"cache": cache_root, "temp": temp}
        self.reproducers = cache_root / "reproducers"
        self._warned: set[tuple[str, str]] = set()

    def warn(self, failure: Failure) -> bool:
        """Whether it was the first of its kind and backend. Every region's own is in the report and the status."""
        if (failure.backend, failure.kind) in self._warned:
            return False
        self._warned.add((failure.backend, failure.kind))
        log.warning("Kiln: %s", failure.explain())
        return True

    def add(self, failure: Failure) -> None:
        """List one that happened outside a job."""
        self._jobs.add_failed(failure)

    def with_reproducer(
        self,
        failure: Failure,
        task: messages.BuildTask,
        setup: messages.Setup,
        circumstances: Circumstances,
        hardware: dict[str, str],
        answer: Answer | None = None,
    ) -> Failure:
        facts = {"limits": asdict(circumstances), "hardware": hardware, "comfyui": host.version()}
        folder = write_reproducer(self.reproducers, failure, task, setup, facts, answer, self._places)
        return replace(failure, reproducer=str(folder or ""))

    def clear(self) -> list[Failure]:
        """Returns those that were listed."""
        self._warned.clear()
        return self._jobs.remove_failed()
