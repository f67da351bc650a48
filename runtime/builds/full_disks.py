"""Lets builds go on once a full disk has room again."""

from collections.abc import Sequence
from pathlib import Path

from ...store import has_room
from ..artifacts.history import History
from .circuit_breaker import CircuitBreaker


class FullDisks:
    def __init__(self, history: History, breaker: CircuitBreaker, folders: Sequence[Path]) -> None:
        self._history, self._breaker, self._folders = history, breaker, folders
        self._looked_in: object = object()

    def retry_if_freed(self, prompt_id: object) -> None:
        """At most once in a prompt, as a disk with a little room would fail a build at every run."""
        is_new, self._looked_in = prompt_id != self._looked_in, prompt_id
        if not is_new:
            return
        stopped = self._breaker.stopped_by("disk")
        if (stopped or self._history.disk_failures()) and all(map(has_room, self._folders)):
            self._history.forget_disk_failures()
            for backend in stopped:
                self._breaker.note_success(backend)
