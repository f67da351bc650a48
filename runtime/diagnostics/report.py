"""What happened to each region in a run, and the settings that it ran under, as text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import host
from ..planning.plan import Plan
from ..settings import Settings, shown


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
    def of(cls, route: Plan, *, falls_back: bool) -> "Row":
        artifact, checked = route.artifact, route.verification
        reason = route.failure.explain(falls_back=falls_back) if route.failure else route.reason
        if artifact is not None and route.eager_calls:
            reason = reason or "a step was redone in eager"
        return cls(
            region=route.region,
            sizes=route.sizes,
            backend=f"{artifact.backend} ({artifact.entry.meta['recipe']})" if artifact else "",
            compiled_calls=route.compiled_calls,
            eager_calls=route.eager_calls,
            reason=reason,
            is_failure=route.failure is not None,
            error=checked.error if checked else None,
            eager_s=checked.eager_s if checked else None,
            speedup=route.speedup or (checked.eager_s / checked.compiled_s if checked else None),
            build=(artifact.entry.id, artifact.entry.meta["build_s"]) if artifact else None,
            rebuilt=artifact.entry.meta["why"] if artifact else "",
        )

    def __str__(self) -> str:
        facts = [f"compiled with {self.backend}" if self.backend else "not compiled"]
        facts.append(f"{self.compiled_calls} of {self.compiled_calls + self.eager_calls} calls compiled")
        if self.error is not None:
            facts.append(f"error {self.error:.1e}")
        if self.speedup is not None:
            facts.append(f"speed-up {self.speedup:.2f}×")
        lines = [f"{self.region} {self.sizes}".strip() + ": " + ", ".join(facts)]
        if self.reason:
            lines.append(f"    why: {self.reason}")
        if self.rebuilt:
            lines.append(f"    rebuilt: {self.rebuilt}")
        return "\n".join(lines)


@dataclass(frozen=True)
class RunReport:
    model: str
    prompt_id: str | None
    rows: list[Row]
    choices: dict[str, tuple[Any, str]]
    graph_note: str
    """How many calls ran as CUDA graphs, or why none did, if they were asked for."""

    @classmethod
    def of(
        cls, model: str, routes: Iterable[Plan], choices: dict[str, tuple[Any, str]], graph_note: str
    ) -> "RunReport":
        falls_back = choices["on_failure"][0] != "error"
        rows = [Row.of(route, falls_back=falls_back) for route in routes if route.eager_calls or not route.descends]
        return cls(model, host.prompt_id(), rows, choices, graph_note)

    def reasons(self) -> set[str]:
        """Other than failures, which have a warning of their own."""
        return {row.reason for row in self.rows if row.reason and not row.is_failure}

    def _calls(self) -> str:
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
        return "\n".join([self._verdict(), *reasons, f"{self._calls()}."])

    def __str__(self) -> str:
        return "\n".join([self._calls(), *map(str, self.rows), "", "Node settings", _table(self.choices)])


def _table(values: Mapping[str, tuple[Any, str]]) -> str:
    return "\n".join(f"  {name} = {shown(value)} ({origin})" for name, (value, origin) in values.items())


def full_report(reports: Sequence[RunReport], settings: Settings) -> str:
    """The runs of the current prompt, or else of the last prompt that had any."""
    sections = [str(report) for report in reports if report.prompt_id == reports[-1].prompt_id]
    if not reports:
        sections = ["Nothing has run through a Kiln node yet. Connect this node after the sampler."]
    elif reports[-1].prompt_id != host.prompt_id():
        sections.insert(
            0, "Nothing ran through a Kiln node in this prompt. This is the last prompt in which something did."
        )
    sections.append(f"Owner's settings\n{_table(settings.in_force())}")
    if settings.problems:
        sections.append("Problems\n" + "\n".join(f"  {problem}" for problem in settings.problems))
    return "\n\n".join(sections)
