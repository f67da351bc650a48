"""What came of a run, as plain values that hold on to no model, and its summary for the node."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..builds.progress import latest, standing
from ..builds.request import JobRequest, State
from ..planning.plan import Compiled, Descend
from .ledger import Ledger
from .tally import Tally

PROBE = "a step was timed in eager, to see what compiling gains"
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
    reason_then: str
    had_failed: bool
    awaited: JobRequest | None
    hint: str
    error: float | None
    rebuilt: str
    second_choice: str
    """Why the artifact is not of the recipe or backend that was tried first."""
    build: tuple[str, float] | None
    """The artifact's id and the seconds that it took to build."""

    @property
    def reason(self) -> str:
        """Why calls ran uncompiled. If they lacked a build, it tells how that stands now."""
        if self.awaited is None:
            return self.reason_then + self.hint
        return standing(self.awaited) + ("" if self.is_failure else self.hint)

    @property
    def is_failure(self) -> bool:
        return self.had_failed or (self.awaited is not None and latest(self.awaited).state is State.FAILED)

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
        return cls(
            region=first.region,
            sizes=first.sizes if len(tallies) == 1 else f"at {len(tallies)} sizes",
            backend=f"{artifact.backend} ({artifact.entry.meta['recipe']})" if artifact else "",
            compiled_calls=compiled_calls,
            eager_calls=eager_calls,
            reason_then=reason,
            had_failed=failure is not None,
            awaited=plan.awaited,
            hint=getattr(plan, "hint", ""),
            second_choice=artifact.entry.meta.get("second_choice", "") if artifact else "",
            error=checked.error if checked else None,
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
    """The name of its subject, such as Model or VAE."""
    model: str
    prompt_id: str | None
    rows: list[Row]
    node_settings: dict[str, tuple[Any, str]]
    graph_note: str
    """How much was replayed, or what stands in the way of CUDA graphs."""
    flop_share: float | None
    """Of whole steps, whether or not Kiln knows the code that they run. Counted only for a prompt with a report."""
    speed: str = ""
    """Of whole steps, as a sentence. Empty if none could be timed."""
    steady_since: float = 0.0
    """By `time.perf_counter`, the end of the last step in which something was compared, counted or recorded."""
    node_id: str | None = None

    def share(self) -> float:
        """Of its work that ran compiled, by FLOPs where those were counted, and otherwise by calls."""
        compiled = sum(row.compiled_calls for row in self.rows)
        by_calls = compiled / (compiled + sum(row.eager_calls for row in self.rows)) if compiled else 0.0
        return by_calls if self.flop_share is None else self.flop_share

    def reasons(self) -> set[str]:
        """Other than failures, which have a warning of their own."""
        return {row.reason for row in self.rows if row.reason and not row.is_failure}

    def calls(self) -> str:
        compiled = sum(row.compiled_calls for row in self.rows)
        total = compiled + sum(row.eager_calls for row in self.rows)
        note = f" ({self.graph_note})" if self.graph_note else ""
        return f"{self.model}: {compiled} of {total} region calls ran compiled{note}"

    def headline(self) -> str:
        if not self.rows:
            return "No step has ended, or none had a block to compile"
        if not any(row.compiled_calls for row in self.rows):
            return "Uncompiled"
        return self.speed or ("Partly compiled" if any(row.eager_calls for row in self.rows) else "Compiled")

    def summary(self) -> str:
        """The headline, and the main reason for eager calls."""
        rows = (row for row in self.rows if row.reason and row.reason != PROBE)
        if (worst := max(rows, key=lambda row: row.eager_calls, default=None)) is None:
            return self.headline()
        return "\n".join([self.headline(), worst.reason if worst.is_failure else f"{worst.region}: {worst.reason}."])


class Journal:
    """The last few runs, and the calls of all."""

    def __init__(self) -> None:
        self.runs: deque[RunOutcome] = deque(maxlen=_KEPT_RUNS)
        self.calls: Counter[str] = Counter(compiled=0, eager=0)
        self.comparisons = 0
        self.ledger = Ledger()

    def add(self, outcome: RunOutcome) -> None:
        for reason in outcome.reasons() - {reason for earlier in self.runs for reason in earlier.reasons()}:
            log.info("Kiln: part of %s ran uncompiled: %s.", outcome.model, reason)
        self.runs.append(outcome)
