"""The time that Kiln has saved on this machine, and the time that it has spent on builds and checks."""

import threading

from ..artifacts.history import History

BALANCE_FORMAT = 1
_WORTH_WRITING_S = 2.0


class Balance:
    """Servers that share a cache add to one sum. Any thread may call."""

    def __init__(self, history: History) -> None:
        self._history, self._lock = history, threading.Lock()
        self._saved_s = self._spent_s = 0.0
        """What the note does not hold yet."""

    def add(self, *, saved_s: float = 0.0, spent_s: float = 0.0) -> None:
        with self._lock:
            self._saved_s += saved_s
            self._spent_s += spent_s
            if abs(self._saved_s) + self._spent_s >= _WORTH_WRITING_S:
                self._history.note_balance({"format": BALANCE_FORMAT, **self._sums()})
                self._saved_s = self._spent_s = 0.0

    def seconds(self) -> dict[str, float]:
        with self._lock:
            return self._sums()

    def _sums(self) -> dict[str, float]:
        note = self._history.balance() or {}
        note = note if note.get("format") == BALANCE_FORMAT else {}
        return {"saved_s": note.get("saved_s", 0) + self._saved_s, "spent_s": note.get("spent_s", 0) + self._spent_s}
