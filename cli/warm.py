"""`kiln warm WORKFLOW.json`"""

import argparse
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ..store import Store
from .context import FAILED, SUCCESS, CommandError, Context, add_common_arguments, counted
from .numbers import at_least
from .own_server import own_server
from .workflow_file import Graph, as_under_the_switch, parse_size, read_workflow, variant, with_widgets


def add_workflow_arguments(parser: argparse.ArgumentParser, default_steps: int | None) -> None:
    parser.add_argument("workflow", type=Path, metavar="WORKFLOW.json", help="in the API's format")
    parser.add_argument("--size", type=parse_size, action="append", metavar="WxH", help="in pixels; may be repeated")
    steps = f"sampling steps (default: {default_steps or 'as in the workflow'})"
    parser.add_argument("--steps", type=at_least(1), default=default_steps, help=steps)
    add_common_arguments(parser)
    parser.set_defaults(comfyui_flags=[])
    parser.epilog = "Flags for ComfyUI go last, after --."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workflow_arguments(parser, default_steps=None)
    parser.add_argument("--check", action="store_true", help="build nothing; list what is missing, and fail on a miss")


def run(options: argparse.Namespace, context: Context) -> int:
    environment = {"KILN_MODE": "cache-only" if options.check else "on", "KILN_TRY_ALL": "true"}
    return render_all(options, context, options.comfyui_flags, environment, builds=not options.check)


def render_all(
    options: argparse.Namespace,
    context: Context,
    flags: Sequence[str],
    environment: Mapping[str, str],
    *,
    builds: bool,
    adjust: Callable[[Graph], Graph] = lambda graph: graph,
) -> int:
    """`adjust` gets each variant of the workflow once that has its compile nodes."""
    graph = read_workflow(options.workflow)
    variants = {size: variant(graph, size, options.steps) for size in options.size or [None]}
    errors = []
    with own_server(context, flags, environment) as server:
        cache = server.status()["settings"]["cache_dir"]["value"]
        # The server would build into a spare folder, which no other server reads.
        if builds and not Store(Path(cache), 0).writable():
            raise CommandError(f"The cache {cache} cannot be written.", FAILED)
        for size, plain in variants.items():
            changed = adjust(as_under_the_switch(plain, functools.cache(server.output_types)))
            changed = with_widgets(changed, mode="wait", on_failure="error" if builds else "fallback")
            context.say(f"Rendering at {size[0]}x{size[1]}" if size else "Rendering")
            if error := server.render(changed):
                errors.append(error.text)
                if error.is_kilns and builds:
                    context.say("Going on with the other regions")
                    server.render(with_widgets(changed, on_failure="fallback"))
        status = server.status()
    if not errors and not any(status["calls"].values()):
        errors.append("No model ran through Kiln. If the workflow has Kiln nodes, one must lead to the sampler.")
    built, misses = status["compiles"], status["misses"]
    problems = [*dict.fromkeys(errors), *(f"Missing: {miss}" for miss in misses)]
    verdict = "lacks some of what the workflow needs" if problems else "is ready for the workflow"
    summary = f"Built {counted(built, 'artifact')}. " * builds + f"The cache {cache} {verdict}."
    data = {"built": built, "calls": status["calls"], "misses": misses, "errors": errors, "cache": cache}
    context.answer(data, "\n".join([*problems, summary]))
    return FAILED if problems else SUCCESS
