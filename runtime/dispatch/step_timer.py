"""Watches real steps under `auto`, since timings of single blocks can promise what a whole step does not keep.

Steps differ for reasons that Kiln cannot see. So compiling is given up only if the fastest of several compiled steps,
taken before, between and after two eager ones, is slower than both of those.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

_COMPILED_STEPS = 3
_EAGER_STEPS = 2
_MOST_PROBES = 6
"""Eager steps that turn out to be of another kind are of no use, and each costs the user time."""
_SUSPICIOUS = 1.25
"""Times what the compiled regions alone took in eager. The rest of a step needs some room too."""
_SLOWER = 1.03
_WORKLOADS = 256


@dataclass
class _Samples:
    """Of like steps that used the same artifacts."""

    artifacts: Hashable
    compiled_steps: int = 0
    fastest_s: float = math.inf
    eager_s: list[float] = field(default_factory=list)


@dataclass
class _Workload:
    epoch: int
    by_kind: dict[Hashable, _Samples] = field(default_factory=dict)
    probes: int = 0
    needs_probe: bool = False
    is_slower: bool = False


class StepTimer:
    """`epoch` changes whenever a build or a timing starts or ends. The caller notes no step during which it did."""

    def __init__(self) -> None:
        self._workloads: OrderedDict[Hashable, _Workload] = OrderedDict()

    def is_slower(self, workload: Hashable, epoch: int) -> bool:
        return self._state(workload, epoch).is_slower

    def take_probe(self, workload: Hashable, epoch: int) -> bool:
        """Whether this step is to run in eager, and be timed."""
        state = self._state(workload, epoch)
        is_due, state.needs_probe = state.needs_probe, False
        state.probes += is_due
        return is_due

    def note_compiled_step(
        self,
        workload: Hashable,
        epoch: int,
        kind: Hashable,
        artifacts: Hashable,
        seconds: float,
        regions_eager_s: float | None,
    ) -> None:
        """Without `regions_eager_s` nothing tells whether a step looks slow, and one eager step is always timed."""
        state = self._state(workload, epoch)
        if kind not in state.by_kind or state.by_kind[kind].artifacts != artifacts:
            state.by_kind[kind] = _Samples(artifacts)
        samples = state.by_kind[kind]
        samples.compiled_steps += 1
        samples.fastest_s = min(samples.fastest_s, seconds)
        limit = max(samples.eager_s) * _SLOWER if samples.eager_s else (regions_eager_s or 0) * _SUSPICIOUS
        if samples.compiled_steps >= _COMPILED_STEPS and samples.fastest_s > limit:
            state.is_slower = len(samples.eager_s) >= _EAGER_STEPS
            state.needs_probe = not state.is_slower and state.probes < _MOST_PROBES

    def note_eager_step(self, workload: Hashable, epoch: int, kind: Hashable, seconds: float) -> None:
        if (samples := self._state(workload, epoch).by_kind.get(kind)) is not None:
            samples.eager_s.append(seconds)

    def clear(self) -> None:
        self._workloads = OrderedDict()

    def _state(self, workload: Hashable, epoch: int) -> _Workload:
        workloads = self._workloads
        if workload not in workloads or workloads[workload].epoch != epoch:
            workloads[workload] = _Workload(epoch)
        workloads.move_to_end(workload)
        if len(workloads) > _WORKLOADS:
            workloads.popitem(last=False)
        return workloads[workload]
