"""`kiln bisect FOLDER`"""

import argparse
import os
from pathlib import Path

from .bug_report import bug_report
from .context import SUCCESS, CommandError, Context
from .replay import Replay, add_replay_arguments
from .trials import Trials

_REPORT = "bug-report.md"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_replay_arguments(parser, "after which the compiler counts as hung (default: 10 times a good build)")
    parser.add_argument("--output", type=Path, metavar="FILE", help=f"the report (default: {_REPORT} in FOLDER)")


def run(options: argparse.Namespace, context: Context) -> int:
    with Replay(options.folder, context) as replay:
        path = options.output or replay.folder / _REPORT
        # Checked first, since the search can take an hour.
        if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise CommandError(f"The report cannot be written to {path}. Name a file with --output.")
        context.say(f"Replaying {replay.title}")
        case = Trials(replay, options.timeout, context.say).shrink()
    path.write_text(bug_report(replay, case), encoding="utf-8")
    start, stop = case.range
    data = {"flags": case.flags, "operations": [start, stop], "of": case.operations, "kind": case.kind, "report": path}
    lines = [
        f"Flags that it takes: {' '.join(case.flags) or 'none'}",
        f"Operations that it takes: {stop - start} of {case.operations}",
        f"Bug report: {path}",
    ]
    context.answer(data, "\n".join(lines))
    return SUCCESS
