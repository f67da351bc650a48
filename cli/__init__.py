"""The `kiln` command. Each subcommand is one module with `add_arguments` and `run`, imported only when it is used."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from .. import __version__
from .context import BAD_INPUT, CommandError, Context

_COMMANDS = {
    "doctor": "build and run a tiny graph with each backend, and name what is missing",
    "repro": "replay a failure from its reproducer folder",
    "bisect": "shrink a failure to the fewest flags and the smallest graph, and write a bug report",
    "retry": "forget failed builds and quarantined artifacts, so that they are built again",
    "warm": "build all that a workflow needs ahead of time",
    "build": "cross-compile a workflow's models for a card that this machine lacks",
    "cache": "list, prune, export or import the cache",
    "install": "link Kiln into a ComfyUI's custom_nodes folder",
    "uninstall": "remove that link",
}
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A Windows pipe cannot hold every character of a path or a compiler's message.
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    parser = argparse.ArgumentParser(prog="kiln", description="Tools for Kiln, the compile nodes for ComfyUI.")
    parser.add_argument("--version", action="version", version=f"kiln {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:
            module = importlib.import_module(f".{name}", __name__)
            module.add_arguments(command)
    # What follows `--` is for ComfyUI.
    split = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:split])
    if words[split + 1 :] and not hasattr(options, "comfyui_flags"):
        parser.error(f"kiln {options.command} takes nothing after --")
    options.comfyui_flags = words[split + 1 :]
    context = Context(options)
    try:
        return int(module.run(options, context))
    except (CommandError, OSError) as error:
        context.fail(str(error))
        return error.code if isinstance(error, CommandError) else BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
