"""Builds variants of a reproducer, and keeps the smallest that fails as the whole did."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..contract import messages
from ..runtime.builds.reproducer import graph_files
from ..runtime.builds.worker_process import BEFORE_COMPILER, Answer
from ..runtime.options import DEFAULT_TIMEOUT_S
from ..runtime.privacy import scrubbed
from ..watchdog import Usage
from .context import FAILED, CommandError
from .replay import Replay
from .shrink import Pipeline, fewest, gist, shortest_range

Cut = tuple[int, int]

_HANG_FACTOR = 10
"""A build counts as hung when it takes this many times as long as the whole graph does without the flags."""
_SHORTEST_HANG_S = 60.0


@dataclass(frozen=True)
class Case:
    """A build that failed, with all that a report needs."""

    flags: list[str]
    cut: Cut | None
    kind: str
    stage: str
    cause: str
    log: str
    graphs: dict[str, str]
    operations: int
    """Of the whole graph."""

    @property
    def range(self) -> Cut:
        return self.cut or (0, self.operations)

    def is_like(self, other: "Case") -> bool:
        """Passes are not compared: they are sampled, and a quick one can be missed."""
        if (self.kind, self.stage.partition(":")[0]) != (other.kind, other.stage.partition(":")[0]):
            return False
        return self.kind != "compiler" or gist(self.cause) == gist(other.cause)


class _CompilerClock:
    """Leaves out the worker's start and the export, which each hang makes the next build pay again."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._before_s = 0.0

    def tick(self, stage: str, usage: Usage) -> None:
        if stage in BEFORE_COMPILER:
            self._before_s = usage.elapsed_s
        self.seconds = usage.elapsed_s - self._before_s


class Trials:
    """Builds the reproducer as it is at once. Without a `timeout_s`, a good build shortens the recorded one."""

    def __init__(self, replay: Replay, timeout_s: float | None, say: Callable[[str], None]) -> None:
        self._replay, self._say = replay, say
        self._timeout_s, self._is_calibrated = timeout_s or replay.limits.deadline_s, timeout_s is not None
        self._tried: dict[tuple[tuple[str, ...], Cut | None], Case | None] = {}
        if (whole := self._try(replay.task["flags"], None)) is None:
            raise CommandError("It does not fail now, so there is nothing to shrink.", FAILED)
        if whole.stage in BEFORE_COMPILER:
            raise CommandError(f"It fails before the compiler runs, so nothing can be shrunk: {whole.cause}", FAILED)
        self.smallest = whole

    def shrink(self) -> Case:
        self._shrink_flags()
        shortest_range(self.smallest.operations, lambda start, stop: self._fails(self.smallest.flags, (start, stop)))
        # A flag may only have served to get the rest of the graph past the compiler.
        self._shrink_flags()
        return self.smallest

    def _shrink_flags(self) -> None:
        cut, before = self.smallest.cut, None
        while self.smallest.flags != before:
            before = self.smallest.flags
            for index, flag in enumerate(fewest(before, partial(self._fails, cut=cut))):
                if len((pipeline := Pipeline(flag)).passes) > 1:
                    fewest(range(len(pipeline.passes)), partial(self._fails_with_passes, index, pipeline))

    def _fails_with_passes(self, index: int, pipeline: Pipeline, positions: list[int]) -> bool:
        flags = list(self.smallest.flags)
        flags[index] = pipeline.with_only(positions)
        return bool(positions) and self._fails(flags, self.smallest.cut)

    def _fails(self, flags: list[str], cut: Cut | None) -> bool:
        """In the same way as before. Another failure would be another bug."""
        case = self._try(flags, cut)
        if case is None or not case.is_like(self.smallest):
            return False
        self.smallest = case
        return True

    def _try(self, flags: list[str], cut: Cut | None) -> Case | None:
        if (trial := (tuple(flags), cut)) not in self._tried:
            answer = self._build(flags, cut)
            part = f"operations {cut[0]} to {cut[1]}" if cut else "the whole graph"
            outcome = f"fails ({answer.kind})" if answer.kind else "builds"
            self._say(f"  {outcome}: {part} with {' '.join(flags) or 'no flags'}")
            self._tried[trial] = self._case(flags, cut, answer.kind, answer) if answer.kind else None
        return self._tried[trial]

    def _build(self, flags: list[str], cut: Cut | None) -> Answer:
        changes: dict[str, Any] = {"flags": flags, "cut": cut}
        if cut is not None:
            changes["dynamic"] = [[] for _ in self._replay.task["dynamic"]]
        clock = _CompilerClock()
        limits = replace(self._replay.limits, deadline_s=DEFAULT_TIMEOUT_S + self._timeout_s)
        answer = self._replay.run(
            changes, limits, on_progress=clock.tick, cancelled=lambda: clock.seconds > self._timeout_s
        )
        if answer.kind == "cancelled":
            answer.kind, answer.cause = "timeout", f"The compiler had not finished after {self._timeout_s:.0f} s."
        elif answer.kind is None and cut is None and not self._is_calibrated:
            self._timeout_s = min(self._timeout_s, max(_SHORTEST_HANG_S, _HANG_FACTOR * clock.seconds))
            self._is_calibrated = True
        return answer

    def _case(self, flags: list[str], cut: Cut | None, kind: str, answer: Answer) -> Case:
        places = {"comfyui": self._replay.setup["comfyui"], "scratch": answer.folder.parent}

        def public(text: str) -> str:
            """The artifact's files go by their bare names, so that a command runs where the report's graph is saved."""
            return re.sub(rf"<scratch>[\\/]+\d+[\\/]+{messages.ARTIFACT}[\\/]+", "", scrubbed(text, places))

        counted = answer.folder / messages.OPERATIONS
        operations = int(counted.read_bytes()) if counted.exists() else 0
        graphs = {name: public(text) for name, text in graph_files(answer).items()}
        return Case(flags, cut, kind, answer.stage, public(answer.cause), public(answer.log), graphs, operations)
