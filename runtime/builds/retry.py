"""Forgets failures, so that the next run builds again."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from ..artifacts.history import History
from .circuit_breaker import CircuitBreaker
from .failure_log import FailureLog


class Retry:
    def __init__(
        self, history: History, breaker: CircuitBreaker, failures: FailureLog, on_retry: Callable[[], None]
    ) -> None:
        self._history, self._breaker, self._failures, self._on_retry = history, breaker, failures, on_retry
        self._last = history.last_retry()

    def forget_all(self) -> int:
        """Returns how many failures there were. One that is both listed and remembered counts once."""
        remembered: Counter[object] = Counter(replace(failure, reproducer="") for failure in self._history.failures())
        self._history.forget_failures()
        return (remembered | self._forget_own()).total()

    def follow_command_line(self) -> None:
        """`kiln retry` has cleared the cache's notes, but cannot reach what this process remembers."""
        if (latest := self._history.last_retry()) != self._last:
            self._last = latest
            self._history.forget_unwritten()
            self._forget_own()

    def _forget_own(self) -> Counter[object]:
        self._breaker.clear()
        self._on_retry()
        return Counter(replace(failure, reproducer="") for failure in self._failures.clear())
