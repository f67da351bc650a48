"""The share of a run's FLOPs that ran compiled. Whole steps are counted, so work that Kiln never saw is in it too."""

from collections.abc import Hashable

from .. import host
from .flops import FlopCounter
from .step import Step

_REPORT_NODE = "KilnReport"

StepFlops = dict[Hashable, tuple[int, int]]
"""By workload, the FLOPs and the outermost calls of the step that was counted."""


class FlopShare:
    """Counting slows each of torch's calls. So it takes one step of each workload, and only if a report will say it."""

    def __init__(self, kept: StepFlops | None = None) -> None:
        """With `kept` from earlier runs, a model whose runs have one step can be timed in that step."""
        self._is_wanted = any(node.get("class_type") == _REPORT_NODE for node in host.running_prompt().values())
        self._per_step: StepFlops = kept if kept is not None and self._is_wanted else {}
        self._compiled = self._total = 0

    def counter_for(self, workload: Hashable) -> FlopCounter | None:
        return FlopCounter() if self._is_wanted and workload not in self._per_step else None

    def add(self, step: Step, workload: Hashable) -> None:
        compiled = sum(tally.flops for tally in step.compiled) if self._is_wanted else 0
        if step.flops is not None and compiled + step.flops.total:
            self._per_step[workload] = compiled + step.flops.total, step.outermost_calls
        if workload not in self._per_step:
            return
        flops, calls = self._per_step[workload]
        # A step whose blocks a cache skipped has not done that work.
        if step.flops or step.outermost_calls >= max(1, calls):
            self._compiled += compiled
            self._total += max(compiled, flops)

    def value(self) -> float | None:
        return self._compiled / self._total if self._total else None
