"""What came of a run, as plain values that hold on to no model, and its summary for the node."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..planning.plan import Compiled, Descend
from .tally import Tally

_KEPT_RUNS = 16
_SIZES_LISTED = 6

log = logging.getLogger("kiln")


@dataclass(frozen=True)
class Row:
    region: str
    sizes: str
    backend: str
    compiled_calls: int
    eager_calls: int
    reason: str
    is_failure: bool
    error: float | None
    eager_s: float | None
    speedup: float | None
    rebuilt: str
    build: tuple[str, float] | None
    """The artifact's id and the seconds that it took to build."""

    @classmethod
    def of(cls, tallies: Sequence[Tally], *, falls_back: bool) -> "Row":
        """The tallies differ in their sizes only. The figures are those of the first."""
        first = tallies[0]
        plan, checked = first.plan, first.verification
        compiled_calls, eager_calls = sum(t.compiled_calls for t in tallies), sum(t.eager_calls for t in tallies)
        artifact = failure = None
        if isinstance(plan, Compiled):
            artifact, reason = plan.artifact, first.note or ("a step was redone in eager" if eager_calls else "")
        else:
            failure = plan.failure
            reason = failure.explain(falls_back=falls_back or isinstance(plan, Descend)) if failure else plan.reason
        timed = None if isinstance(plan, Descend) else plan.speedup
        return cls(
            region=first.region,
            sizes=first.sizes if len(tallies) == 1 else f"at {len(tallies)} sizes",
            backend=f"{artifact.backend} ({artifact.entry.meta['recipe']})" if artifact else "",
            compiled_calls=compiled_calls,
            eager_calls=eager_calls,
            reason=reason,
            is_failure=failure is not None,
            error=checked.error if checked else None,
            eager_s=checked.eager_s if checked else None,
            speedup=timed or (checked.eager_s / checked.compiled_s if checked else None),
            build=(artifact.entry.id, artifact.entry.meta["build_s"]) if artifact else None,
            rebuilt=artifact.entry.meta["why"] if artifact else "",
        )


def rows_of(tallies: Iterable[Tally], *, falls_back: bool) -> list[Row]:
    """One for each kind of call, or one for all sizes of a plan that served very many."""
    groups: defaultdict[object, list[Tally]] = defaultdict(list)
    for tally in tallies:
        plan = tally.plan
        if tally.compiled_calls or tally.eager_calls or getattr(plan, "failure", None):
            groups[tally.region, plan.artifact if isinstance(plan, Compiled) else plan.reason].append(tally)
    merged = [[group] if len(group) > _SIZES_LISTED else [[each] for each in group] for group in groups.values()]
    return [Row.of(each, falls_back=falls_back) for group in merged for each in group]


@dataclass(frozen=True)
class RunOutcome:
    kind: str
    """That of the node: Model, VAE or ControlNet."""
    model: str
    prompt_id: str | None
    rows: list[Row]
    node_settings: dict[str, tuple[Any, str]]
    graph_note: str
    """How much was replayed, or what stands in the way of CUDA graphs."""
    flop_share: float | None
    """Of whole steps, whether or not Kiln knows the code that they run. Counted only for a prompt with a report."""

    def reasons(self) -> set[str]:
        """Other than failures, which have a warning of their own."""
        return {row.reason for row in self.rows if row.reason and not row.is_failure}

    def calls(self) -> str:
        compiled = sum(row.compiled_calls for row in self.rows)
        total = compiled + sum(row.eager_calls for row in self.rows)
        note = f" ({self.graph_note})" if self.graph_note else ""
        return f"{self.model}: {compiled} of {total} region calls ran compiled{note}"

    def _speedup(self) -> float | None:
        """Of the compiled regions together, each weighed by its time in eager."""
        timed = [(row.eager_s * row.compiled_calls, row.speedup) for row in self.rows if row.speedup and row.eager_s]
        compiled_s = sum(seconds / speedup for seconds, speedup in timed)
        return sum(seconds for seconds, _ in timed) / compiled_s if compiled_s else None

    def _verdict(self) -> str:
        if (speedup := self._speedup()) is None:
            return "Uncompiled"
        speed = f"{speedup:.1f}× faster" if speedup >= 1 else f"{1 / speedup:.1f}× slower"
        return (
            f"Partly compiled, those parts {speed}" if any(row.eager_calls for row in self.rows) else f"Blocks {speed}"
        )

    def summary(self) -> str:
        """The verdict, then the main reason for eager calls, then the count."""
        worst = max((row for row in self.rows if row.reason), key=lambda row: row.eager_calls, default=None)
        reasons = [] if worst is None else [worst.reason if worst.is_failure else f"{worst.region}: {worst.reason}."]
        return "\n".join([self._verdict(), *reasons, f"{self.calls()}."])


class Journal:
    """The last few runs, and the calls of all."""

    def __init__(self) -> None:
        self.runs: deque[RunOutcome] = deque(maxlen=_KEPT_RUNS)
        self.calls: Counter[str] = Counter(compiled=0, eager=0)

    def add(self, outcome: RunOutcome) -> None:
        for reason in outcome.reasons() - {reason for earlier in self.runs for reason in earlier.reasons()}:
            log.info("Kiln: part of %s ran uncompiled: %s.", outcome.model, reason)
        self.runs.append(outcome)
