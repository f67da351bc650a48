"""How long whole steps take with Kiln and without, for the line that users read."""

import statistics
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

_KINDS = 32
_STEPS = 20
_STEPS_BEFORE_EAGER = 3
_MOST_TRIES = 3
_NOTICEABLE = 1.05


@dataclass
class _Times:
    compiled_s: deque[float] = field(default_factory=lambda: deque(maxlen=_STEPS))
    eager_s: float | None = None
    tries: int = 0


class StepSpeeds:
    """Of one model. Steps of one kind have the same sizes, calls and artifacts, and no build ran beside them."""

    def __init__(self) -> None:
        self._kinds: OrderedDict[Hashable, _Times] = OrderedDict()

    def note_compiled(self, kind: Hashable, seconds: float) -> None:
        self._kinds.setdefault(kind, _Times()).compiled_s.append(seconds)
        self._kinds.move_to_end(kind)
        if len(self._kinds) > _KINDS:
            self._kinds.popitem(last=False)

    def take_probe(self, kind: Hashable) -> bool:
        """Whether the next step of this kind is to run in eager. One is enough for as long as the server lives."""
        times = self._kinds.get(kind, _Times())
        is_due = times.eager_s is None and len(times.compiled_s) >= _STEPS_BEFORE_EAGER and times.tries < _MOST_TRIES
        times.tries += is_due
        return is_due

    def note_eager(self, kind: Hashable, seconds: float) -> None:
        if (times := self._kinds.get(kind)) is not None:
            times.eager_s = min(seconds, times.eager_s or seconds)

    def sentence(self, kind: Hashable) -> str:
        """Empty if no such step has been timed."""
        if (times := self._kinds.get(kind)) is None:
            return ""
        seconds = statistics.median(times.compiled_s)
        if times.eager_s is None:
            return f"Compiled: {_duration(seconds)} a step"
        gain = times.eager_s / seconds
        verdict = (
            f"{gain:.1f}× faster"
            if gain >= _NOTICEABLE
            else f"{1 / gain:.1f}× slower"
            if 1 / gain >= _NOTICEABLE
            else "No faster"
        )
        return f"{verdict}: {_duration(seconds)} a step, {_duration(times.eager_s)} without Kiln"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"
