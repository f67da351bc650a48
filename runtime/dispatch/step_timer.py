"""Watches real steps under `auto`, since timings of single blocks can promise what a whole step does not keep."""

import statistics
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

_STEPS = 3
_SUSPICIOUS = 1.25
"""Times what the compiled regions alone took in eager. The rest of a step needs some room too."""
_SLOWER = 1.03


@dataclass
class _Workload:
    compiled_s: deque[float] = field(default_factory=lambda: deque(maxlen=_STEPS))
    eager_s: float | None = None
    needs_probe: bool = False
    is_slower: bool = False


class StepTimer:
    """When compiled steps look slow, one step runs in eager to settle it."""

    def __init__(self) -> None:
        self._workloads: dict[Hashable, _Workload] = defaultdict(_Workload)

    def reason_for_eager(self, workload: Hashable) -> str | None:
        state = self._workloads[workload]
        if state.is_slower:
            return "real steps were slower with it than without"
        return "one step was timed in eager, to see whether compiling pays" if state.needs_probe else None

    def note_compiled_step(self, workload: Hashable, seconds: float, regions_eager_s: float | None) -> None:
        """Without `regions_eager_s` nothing tells whether a step looks slow, and one eager step is always timed."""
        state = self._workloads[workload]
        state.compiled_s.append(seconds)
        if len(state.compiled_s) == _STEPS:
            limit = (regions_eager_s or 0) * _SUSPICIOUS if state.eager_s is None else state.eager_s * _SLOWER
            state.needs_probe = min(state.compiled_s) > limit

    def note_eager_step(self, workload: Hashable, seconds: float) -> None:
        state = self._workloads[workload]
        if state.needs_probe:
            state.is_slower = statistics.median(state.compiled_s) > seconds * _SLOWER
            state.eager_s, state.needs_probe = seconds, False
            state.compiled_s.clear()

    def clear(self) -> None:
        self._workloads.clear()
