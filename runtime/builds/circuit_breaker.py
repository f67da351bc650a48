"""Trouble that would hit every region of a backend alike, and should cost one failure only."""

from collections import defaultdict

from ..artifacts.history import Circumstances
from ..failure import Failure

_FAILURES_IN_A_ROW = 3


class CircuitBreaker:
    """They end with the process, since mending an installation leaves no trace that Kiln could see."""

    def __init__(self) -> None:
        self._current: dict[str, tuple[Failure, Circumstances]] = {}
        self._streaks: dict[str, list[Failure]] = defaultdict(list)

    def of(self, backend: str, now: Circumstances) -> Failure | None:
        failure, then = self._current.get(backend, (None, now))
        if failure is not None and now.may_mend(failure.kind, then):
            self.note_success(backend)
            return None
        return failure

    def note_failure(self, failure: Failure, circumstances: Circumstances) -> None:
        """Of a whole order, with every rung tried."""
        streak = self._streaks[failure.backend]
        streak[:] = [*(earlier for earlier in streak if earlier.kind == failure.kind), failure]
        if is_general(failure) or len(streak) >= _FAILURES_IN_A_ROW:
            self._current[failure.backend] = (streak[0], circumstances)

    def note_success(self, backend: str) -> None:
        self._streaks.pop(backend, None)
        self._current.pop(backend, None)

    def clear(self) -> None:
        self._streaks.clear()
        self._current.clear()


def is_general(failure: Failure) -> bool:
    return failure.stage == "start" or failure.kind in ("unavailable", "disk")
