"""A shrunk failure as Markdown, for the compiler's own issue tracker."""

import json
import re
import textwrap

from ..contract import messages
from ..runtime.builds.reproducer import VERSIONS, compiler_commands, versions
from .replay import Replay
from .trials import Case

_LOG_LINES = 40
_TITLE_WIDTH = 140
_PYTHON_TRACEBACK = re.compile(r"^Traceback \(most recent call last\):\n(?:  .*\n)+(?:[\w.]+: )?", re.M)


def bug_report(replay: Replay, case: Case) -> str:
    task = replay.task
    start, stop = case.range
    commands = compiler_commands(case.log)
    # With its command and its input, the compiler's maintainers need neither Kiln nor Python.
    inputs = [name for name in case.graphs if name != messages.GRAPH and any(name in line for line in commands)]
    output = _PYTHON_TRACEBACK.sub("", case.log) if inputs else case.log
    sections = [
        f"# {_title(task['backend'], case)}",
        "## What happens",
        _fenced(case.cause),
        f"The last stage seen was `{case.stage}`. The graph is {stop - start} of the {case.operations} operations of "
        f"ComfyUI's `{task['request']['region']}`, exported with `torch.export`. Weights are inputs.",
        "## How to reproduce it",
    ]
    if inputs:
        sections += [f"Save `{inputs[0]}` from below, and run:", _fenced(_without_folder(commands[0]), "sh")]
    else:
        sections += [f"Compile the graph below with {task['backend']} (Kiln's recipe `{task['recipe']}`)."]
    if case.stage == "trial":
        sections += ["It compiles. The failure shows when the result runs on random inputs and is compared with torch."]
    if case.flags:
        sections += ["This failure needs each of these flags:", _fenced("\n".join(case.flags))]
    else:
        sections += ["It needs no optional flag."]
    if lines := [line for line in output.strip().splitlines() if not (inputs and line in commands)]:
        sections += ["## Output", _fenced("\n".join(_head_and_tail(lines)))]
    for name in (*inputs, *(case.graphs.keys() & {messages.GRAPH})):
        heading, language = (name, "mlir") if name in inputs else ("The graph in PyTorch", "python")
        sections += [f"## {heading}", _fenced(case.graphs[name], language)]
    here = {**versions(), "target": task["target"] or task["request"]["device"]}
    sections += ["## Versions", _fenced(json.dumps(here, indent=1), "json")]
    if (recorded := replay.folder / VERSIONS).is_file():
        sections += ["Where it was first seen:", _fenced(recorded.read_text("utf-8", errors="replace"), "json")]
    return "\n\n".join(sections) + "\n"


def _title(backend: str, case: Case) -> str:
    if case.kind == "compiler":
        return f"{backend}: {textwrap.shorten(case.cause.rpartition('error: ')[2], _TITLE_WIDTH, placeholder='...')}"
    return f"{backend}: {case.kind} at `{case.stage}`"


def _without_folder(command: str) -> str:
    return re.sub(r"""^(?:(["'])[^"']*[\\/]([^"']+)\1|\S*[\\/](\S+))""", lambda match: match[2] or match[3], command)


def _fenced(text: str, language: str = "") -> str:
    fence = "```"
    while fence in text:
        fence += "`"
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def _head_and_tail(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _LOG_LINES else [*lines[: _LOG_LINES // 2], "...", *lines[-_LOG_LINES // 2 :]]
