"""Spends a share of the sampling time on comparing compiled calls with eager, each in its turn."""

import random

_LEAST_COST_S = 0.1
"""A step with a comparison in it cannot be replayed, which costs about this much where the host is the bottleneck."""


class Rotation:
    def __init__(self, share: float) -> None:
        self._share, self._credit_s = share, 0.0
        # Otherwise servers that start for one picture would all compare the first block.
        self._turn = random.Random().randrange(1 << 16)

    def earn(self, step_s: float) -> None:
        self._credit_s += self._share * step_s

    def next_call(self, calls: int) -> int | None:
        """Which of a step's compiled `calls` is to be compared, or None if no comparison is due."""
        return self._turn % max(1, calls) if self._credit_s >= _LEAST_COST_S else None

    def pay(self, comparison_s: float) -> None:
        """One that costs more than was earned is made up for by a longer pause."""
        self._credit_s -= max(comparison_s, _LEAST_COST_S)
        self._turn += 1
