"""Stops a backend's builds over trouble that would hit every region alike, so that it costs few failures."""

import logging
from collections import defaultdict
from dataclasses import replace

from ..artifacts.history import Circumstances
from ..failure import Failure

_CLASSES_IN_A_ROW = 3
_OF_THE_MACHINE = ("timeout", "stalled", "memory", "crash")
"""A refusal or a wrong result comes quickly, and says something about one block only."""

log = logging.getLogger("kiln")


class CircuitBreaker:
    """It resets with the process, since mending an installation leaves no trace that Kiln could see."""

    def __init__(self) -> None:
        self._tripped: dict[str, tuple[Failure, Circumstances]] = {}
        self._streaks: dict[str, dict[str, Failure]] = defaultdict(dict)
        """By backend and then by block class, so that no single class can stop the builds of others."""

    def of(self, backend: str, now: Circumstances) -> Failure | None:
        """Why this backend builds nothing for now."""
        failure, then = self._tripped.get(backend, (None, now))
        if failure is not None and now.may_mend(failure.kind, then):
            self.note_success(backend)
            return None
        return failure

    def stopped_by(self, kind: str) -> list[str]:
        return [backend for backend, (failure, _) in list(self._tripped.items()) if failure.kind == kind]

    def note_failure(self, failure: Failure, circumstances: Circumstances) -> None:
        """Of a whole request, with every attempt made."""
        if is_general(failure):
            self._tripped[failure.backend] = failure, circumstances
        elif failure.kind in _OF_THE_MACHINE:
            streak = {name: each for name, each in self._streaks[failure.backend].items() if each.kind == failure.kind}
            self._streaks[failure.backend] = streak = {**streak, failure.region: failure}
            if len(streak) >= _CLASSES_IN_A_ROW:
                cause = f"{failure.cause.rstrip('.')}. After {', '.join(streak)} failed so, no other block is tried"
                self._tripped[failure.backend] = replace(failure, cause=cause), circumstances
                log.warning("Kiln: %s builds nothing more for now: %s. %s", failure.backend, cause, failure.remedy)

    def note_success(self, backend: str) -> None:
        self._streaks.pop(backend, None)
        self._tripped.pop(backend, None)

    def clear(self) -> None:
        self._streaks.clear()
        self._tripped.clear()


def is_general(failure: Failure) -> bool:
    return failure.stage == "start" or failure.kind in ("unavailable", "disk")
