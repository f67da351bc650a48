"""Judges by real steps whether compiling pays, and words the answer for the node.

The baseline is the steps that ran uncompiled anyway, while the builds did. Steps differ for reasons that Kiln cannot
see, so a baseline alone never ends compiling. That takes two steps that are run uncompiled between compiled ones.
"""

import enum
import statistics
from collections.abc import Iterator, Sequence

from ...contract import digest
from ..planning.plan import Compiled
from .record import KEPT_STEPS, ModelRecord, Steps, Workload

_COMPILED_STEPS = 3
_PROBES_FOR_A_VERDICT = 2
_MOST_PROBES = 6
"""A probe that turns out to make other calls is of no use, and each costs the user time."""
_STEPS_TO_SIT_OUT = 200
"""After so many, a verdict against compiling is tested again."""
_STEPS_TO_AWAIT_TIMINGS = 100
"""They are taken only between prompts, and some queues are never idle."""
_GAIN, _LOSS, _NOTICEABLE = 1.02, 1.03, 1.05
_SUSPICIOUS = 1.25
"""Times what the compiled blocks alone took in eager. The rest of a step needs some room too."""
_LIKELY_GAIN_OF_RIVALS = 0.05
_SECONDS_TO_EARN_BUILDS = 150.0
"""Saving a fifth of this pays for a worker's start and two builds."""


class Way(enum.Enum):
    AS_PLANNED = enum.auto()
    PROBE = enum.auto()
    """Uncompiled, to be timed."""
    ASIDE = enum.auto()
    """Uncompiled, since that is faster."""


class Judge:
    """Serves one run. Unless it `decides`, as under `auto`, it only keeps the record."""

    def __init__(self, record: ModelRecord, *, decides: bool) -> None:
        self._record, self._decides = record, decides
        self._seen: dict[str, Workload] = {}
        self.saved_s = 0.0
        """By this run's steady steps, as far as there is a baseline to tell."""

    def way(self, key: str, *, is_alone: bool) -> Way:
        """How the next step of this workload is to run. It `is_alone` if no job shares the machine with it."""
        workload = self._seen[key] = self._record.workload(key)
        if not self._decides:
            return Way.AS_PLANNED
        if workload.steps_to_sit_out:
            workload.steps_to_sit_out -= 1
            return Way.ASIDE
        if is_alone and key in self._record.due_probes:
            self._record.due_probes.remove(key)
            workload.probes += 1
            return Way.PROBE
        return Way.AS_PLANNED

    def note_eager(self, key: str, calls: int, seconds: float, *, is_probe: bool) -> None:
        steps = self._steps(key, calls)
        if is_probe:
            # It is more like the compiled steps around it than any earlier one is.
            steps.probe_s.append(seconds)
            steps.eager_s = min(steps.probe_s)
        else:
            steps.eager_s = min(seconds, steps.eager_s or seconds)

    def note_compiled(
        self, key: str, calls: int, seconds: float, plans: Sequence[Compiled], blocks_eager_s: float | None
    ) -> None:
        """`blocks_eager_s` is what its compiled calls took in their comparisons with eager, where that tells."""
        workload, steps = self._seen[key], self._steps(key, calls)
        if (artifacts := digest(sorted({plan.artifact.entry.id for plan in plans}))) != steps.artifacts:
            steps.artifacts, steps.compiled_s, steps.probe_s, workload.probes = artifacts, [], [], 0
            self._record.steps_in_doubt[key] = 0
        steps.compiled_s = [*steps.compiled_s, seconds][-KEPT_STEPS:]
        workload.seconds += seconds
        gain = self._least_gain() if steps.eager_s is None else steps.eager_s / seconds
        self.saved_s += seconds * (gain - 1)
        if not self._decides or len(steps.compiled_s) < _COMPILED_STEPS:
            return
        fastest = min(steps.compiled_s)
        if steps.eager_s is None:
            wants_probe = fastest > _SUSPICIOUS * blocks_eager_s if blocks_eager_s else False
            wants_probe = wants_probe or not self._has_gained_somewhere()
        elif fastest * _GAIN <= steps.eager_s:
            return
        elif not steps.probe_s:
            wants_probe = True
        # Timings in the worker tell which blocks are to blame, and the next run leaves those uncompiled.
        elif not all([plan.have_timed() for plan in plans]) and self._is_patient(key):  # noqa: C419
            return
        else:
            wants_probe = fastest > _LOSS * max(steps.probe_s)
            if wants_probe and len(steps.probe_s) >= _PROBES_FOR_A_VERDICT:
                workload.steps_to_sit_out, workload.probes, workload.by_calls = _STEPS_TO_SIT_OUT, 0, {}
                return
        if wants_probe and workload.probes < _MOST_PROBES:
            self._record.due_probes.add(key)

    def would_repay(self, build_s: float) -> bool:
        """Whether one of this run's sizes has been used for so long that a little more speed is worth such builds."""
        return any(each.seconds * _LIKELY_GAIN_OF_RIVALS > build_s for each in self._seen.values())

    def has_earned_builds(self) -> bool:
        """Whether the model has run compiled before, or has taken so long on this machine that builds would pay."""
        record = self._record
        return record.seconds > _SECONDS_TO_EARN_BUILDS or any(each.seconds for each in record.workloads.values())

    def end_run(self, seconds: float = 0.0) -> str:
        """Gives the speed of this run's whole steps as a sentence, or nothing if none was timed."""
        self._record.seconds += seconds
        self._record.save()
        return next(map(_sentence, self._timed()), "")

    def gain(self) -> float | None:
        """Of this run's sizes that have a baseline. Otherwise the least that the model had at any size."""
        pairs = [(each.eager_s, statistics.median(each.compiled_s)) for each in self._timed() if each.eager_s]
        if not pairs:
            return self._least_gain() if self._with_baseline() else None
        return sum(eager_s for eager_s, _ in pairs) / sum(compiled_s for _, compiled_s in pairs)

    def _timed(self) -> Iterator[Steps]:
        """For each of this run's workloads, the compiled steps that made the most calls."""
        for workload in self._seen.values():
            if timed := [calls for calls, steps in workload.by_calls.items() if steps.compiled_s]:
                yield workload.by_calls[max(timed, key=int)]

    def _steps(self, key: str, calls: int) -> Steps:
        return self._seen[key].by_calls.setdefault(str(calls), Steps())

    def _is_patient(self, key: str) -> bool:
        self._record.steps_in_doubt[key] += 1
        return self._record.steps_in_doubt[key] <= _STEPS_TO_AWAIT_TIMINGS

    def _with_baseline(self) -> list[tuple[float, list[float]]]:
        known = (steps for workload in self._record.workloads.values() for steps in workload.by_calls.values())
        return [(each.eager_s, each.compiled_s) for each in known if each.eager_s and each.compiled_s]

    def _has_gained_somewhere(self) -> bool:
        return any(min(compiled_s) * _GAIN <= eager_s for eager_s, compiled_s in self._with_baseline())

    def _least_gain(self) -> float:
        """Stands in for the gain at a size that never ran uncompiled."""
        gains = (eager_s / statistics.median(compiled_s) for eager_s, compiled_s in self._with_baseline())
        return min(gains, default=1.0)


def _sentence(steps: Steps) -> str:
    seconds = statistics.median(steps.compiled_s)
    if steps.eager_s is None:
        return f"Compiled: {_duration(seconds)} a step"
    gain = steps.eager_s / seconds
    verdict = "No faster"
    if max(gain, 1 / gain) >= _NOTICEABLE:
        verdict = f"{gain:.1f}× faster" if gain > 1 else f"{1 / gain:.1f}× slower"
    return f"{verdict}: {_duration(seconds)} a step, {_duration(steps.eager_s)} without Kiln"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"
