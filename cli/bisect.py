"""`kiln bisect FOLDER`"""

import argparse
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..contract import messages
from ..runtime.reproducer import graph_files, scrubbed, versions
from .context import FAILED, SUCCESS, CommandError, Context
from .replay import Replay, add_replay_arguments
from .shrink import Pipeline, fewest, shortest_range

_REPORT = "bug-report.md"
_LOG_LINES = 40


@dataclass(frozen=True)
class Case:
    """A build that failed, with all that the report needs."""

    flags: list[str]
    cut: tuple[int, int] | None
    kind: str
    stage: str
    cause: str
    log: str
    graphs: dict[str, str]
    operations: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_replay_arguments(parser)
    parser.add_argument("--output", type=Path, metavar="FILE", help=f"the report (default: {_REPORT} in FOLDER)")


def run(options: argparse.Namespace, context: Context) -> int:
    with Replay(options, context) as replay:
        path = options.output or replay.folder / _REPORT
        if not path.parent.is_dir():
            raise CommandError(f"The report cannot be written: there is no folder {path.parent}.")
        context.say(f"Replaying {replay.title}")
        search = _Search(replay, context)
        whole = search.smallest
        if whole.stage in ("start", "export"):
            raise CommandError(
                f"It fails before any compiler runs, so there is nothing to shrink: {whole.cause}", FAILED
            )
        search.shrink_flags()
        shortest_range(whole.operations, lambda start, stop: search.fails(search.smallest.flags, (start, stop)))
    case = search.smallest
    path.write_text(_report(replay, case, whole), encoding="utf-8")
    start, stop = case.cut or (0, whole.operations)
    data = {"flags": case.flags, "operations": [start, stop], "of": whole.operations, "kind": case.kind, "report": path}
    lines = [
        f"Flags that it takes: {' '.join(case.flags) or 'none'}",
        f"Operations that it takes: {stop - start} of {whole.operations}",
        f"Bug report: {path}",
    ]
    context.answer(data, "\n".join(lines))
    return SUCCESS


class _Search:
    def __init__(self, replay: Replay, context: Context) -> None:
        self._replay, self._context = replay, context
        self._tried: dict[tuple[tuple[str, ...], tuple[int, int] | None], Case | None] = {}
        if (first := self._try(replay.flags, None)) is None:
            raise CommandError("It builds now, so there is nothing to shrink.", FAILED)
        self.smallest = first

    def fails(self, flags: list[str], cut: tuple[int, int] | None = None) -> bool:
        """In the same way as before. Another failure would be another bug."""
        case, known = self._try(flags, cut), self.smallest
        if case is None or (case.kind, case.stage.partition(":")[0]) != (known.kind, known.stage.partition(":")[0]):
            return False
        self.smallest = case
        return True

    def shrink_flags(self) -> None:
        for index, flag in enumerate(fewest(self.smallest.flags, self.fails)):
            pipeline = Pipeline(flag)
            if len(pipeline.passes) > 1:
                fewest(range(len(pipeline.passes)), partial(self._fails_with_passes, index, pipeline))

    def _fails_with_passes(self, index: int, pipeline: Pipeline, positions: list[int]) -> bool:
        flags = list(self.smallest.flags)
        flags[index] = pipeline.with_only(positions)
        return bool(positions) and self.fails(flags)

    def _try(self, flags: list[str], cut: tuple[int, int] | None) -> Case | None:
        if (tuple(flags), cut) in self._tried:
            return self._tried[tuple(flags), cut]
        changes: dict[str, Any] = {"flags": flags, "cut": cut}
        if cut is not None:
            changes["dynamic"] = [[] for _ in self._replay.task["dynamic"]]
        answer, case = self._replay.run(**changes), None
        part = f"operations {cut[0]} to {cut[1]}" if cut else "the whole graph"
        self._context.say(f"  {answer.kind or 'builds'}: {part} with {' '.join(flags) or 'no flags'}")
        if answer.kind is not None:
            counted = answer.folder / messages.OPERATIONS
            places = {"comfyui": self._replay.setup["comfyui"], "scratch": answer.folder.parent}
            graphs = {name: scrubbed(text, places) for name, text in graph_files(answer).items()}
            cause, log = scrubbed(answer.cause, places), scrubbed(answer.log, places)
            operations = int(counted.read_bytes()) if counted.exists() else 0
            case = Case(flags, cut, answer.kind, answer.stage, cause, log, graphs, operations)
        self._tried[tuple(flags), cut] = case
        return case


def _fenced(text: str, language: str = "") -> str:
    fence = "```"
    while fence in text:
        fence += "`"
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def _report(replay: Replay, case: Case, whole: Case) -> str:
    task = replay.task
    start, stop = case.cut or (0, whole.operations)
    recorded = replay.folder / "versions.json"
    sections = [
        f"# {task['backend']}: {case.kind} at `{case.stage}`",
        f"The graph below is {stop - start} of the {whole.operations} operations of ComfyUI's "
        f"`{task['request']['region']}`, exported with `torch.export`. Weights are inputs.",
        "## What happens",
        _fenced(case.cause),
        "## Flags",
        _fenced("\n".join(case.flags)) + "\n\nWithout any one of them, this failure does not happen on the whole block."
        if case.flags
        else "It needs none.",
        *(
            f"## {name}\n\n{_fenced(text, 'mlir' if name.endswith('.mlir') else 'python')}"
            for name, text in case.graphs.items()
        ),
        "## Command and output",
        _fenced("\n".join(_head_and_tail(case.log.splitlines()))),
        "## Versions",
        _fenced(json.dumps({**versions(), "device": task["target"] or task["request"]["device"]}, indent=1), "json"),
    ]
    if recorded.is_file():
        sections += [
            "Where it was first seen:",
            _fenced(recorded.read_text(encoding="utf-8", errors="replace"), "json"),
        ]
    return "\n\n".join(sections) + "\n"


def _head_and_tail(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _LOG_LINES else [*lines[: _LOG_LINES // 2], "...", *lines[-_LOG_LINES // 2 :]]
