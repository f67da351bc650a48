"""Judges the figures against eager's, and writes them and the parts' outcomes as one Markdown table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cases import CORE, DEFAULTS, EAGER, INDUCTOR, LABELS, TENSORRT, Case
from harness import relative_error

from .figures import PLAIN, SETTINGS, Figure
from .schedule import FAILED, PASSED, Part

LEAST_LORA_CHANGE = 0.01
_HEADER = (
    *("Case", "Setting", "Contender", "First prompt", "Later prompts", "Step"),
    *("Error", "Compiled", "On card", "Result"),
)
_KILNS = (DEFAULTS, INDUCTOR, TENSORRT)
_LONGEST_CELL = 200
_ROUNDED_TO_8_BITS = 0.1


@dataclass(frozen=True)
class Table:
    rows: list[Sequence[str]]

    @property
    def has_failure(self) -> bool:
        return any(row[-1].startswith(FAILED) for row in self.rows)

    def __str__(self) -> str:
        lines = [_HEADER, ["---"] * len(_HEADER), *self.rows]
        return "\n".join("| " + " | ".join(map(_cell, line)) + " |" for line in lines)


def _cell(text: str) -> str:
    return " ".join(text.split())[:_LONGEST_CELL].replace("|", "\\|")


def make_table(cases: Mapping[str, Case], figures: Sequence[Figure], parts: Sequence[Part], tolerance: float) -> Table:
    """`tolerance` is the largest relative error that Kiln may have."""
    found = {(figure.case, figure.setting, figure.contender): figure for figure in figures}
    rows: list[Sequence[str]] = []
    if tests := [part for part in parts if part.is_test]:
        passed = sum(part.outcome == PASSED for part in tests)
        rows.append(_remark("GPU tests", f"{passed} of {len(tests)} passed"))
    for name, case in cases.items():
        allowed = max(tolerance, _ROUNDED_TO_8_BITS) if case.packing or case.lowered_to else tolerance
        for setting in SETTINGS:
            eager, bare = found.get((name, setting, EAGER)), found.get((name, PLAIN, EAGER))
            for contender in (EAGER, CORE, *_KILNS):
                if figure := found.get((name, setting, contender)):
                    rows.append([_label(case), setting, LABELS[contender], *_judge(figure, eager, bare, allowed)])
    rows += [_remark(part.title, f"{part.outcome}: {part.detail}") for part in parts if part.outcome != PASSED]
    return Table(rows)


def _label(case: Case) -> str:
    size = f"{case.size}×{case.size}" + (f"×{case.frames}" if case.frames else "")
    return f"{case.published_model.title}, {size}" + (f", {case.steps} steps" if case.has_sampler else "")


def _remark(subject: str, result: str) -> list[str]:
    return [subject, *[""] * (len(_HEADER) - 2), result]


def _judge(figure: Figure, eager: Figure | None, bare: Figure | None, tolerance: float) -> list[str]:
    """`eager` is of the same setting, and `bare` has no LoRA."""
    problems, remark = list(figure.problems), "ok"
    error = relative_error(figure.result, eager.result) if eager and figure is not eager else None
    change = relative_error(eager.result, bare.result) if eager and bare and eager is not bare else None
    if not np.isfinite(figure.result).all():
        problems.insert(0, "the result is not finite")
    if figure.compiled == 0 and figure.contender == DEFAULTS:
        remark = "ok, but it stayed uncompiled"
    elif figure.compiled == 0:
        problems.insert(0, "no compiled code ran")
    if figure is eager and change is not None:
        remark = f"ok, the LoRA changes {change:.0%}"
        if not change > LEAST_LORA_CHANGE:
            problems.append("the LoRA changes nothing")
    # A result that is not far closer to eager's than to the one without the LoRA says nothing about the LoRA.
    if error is not None and not error <= min(tolerance, tolerance if change is None else change / 3):
        if figure.contender in _KILNS:
            problems.append("differs from eager")
        remark = "differs from eager"
    if eager is None:
        remark = "eager was not measured"
    return [
        *_times(figure, None if figure is eager else eager),
        "" if error is None else f"{error:.0e}",
        f"{figure.compiled:.0%}" if figure.contender in _KILNS else "",
        "" if figure.on_card is None else f"{figure.on_card:.0%}",
        f"{FAILED}: {'; '.join(problems)}" if problems else remark,
    ]


def _times(figure: Figure, eager: Figure | None) -> list[str]:
    """Each with its speed against eager's."""
    cells = []
    for field in ("first_prompt_seconds", "later_prompt_seconds", "step_seconds"):
        seconds = getattr(figure, field)
        cells.append(f"{1000 * seconds:.1f} ms" + (f", {getattr(eager, field) / seconds:.2f}×" if eager else ""))
    return cells
