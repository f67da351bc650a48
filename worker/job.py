"""One build, from the request to an artifact that has run once."""

import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import backends
from ..backends.attention import opaque_attention
from ..backends.opaque_linear import opaque_linear
from ..contract import Uncompilable, messages
from ..contract.comparison import all_finite, compare
from . import errors
from .cut import cut_out, operations
from .precision import lower_precision
from .size_guards import size_guards
from .trace import Trace

_CALLS_BACK = {
    opaque_linear: "layers that have their own way to multiply",
    opaque_attention: "the attention function that was chosen",
}


@torch.no_grad()
def run(task: messages.BuildTask, folder: Path, on_stage: Callable[[str], None]) -> dict[str, Any]:
    """The record to store: guards with either a built artifact or the reason why such calls stay uncompiled."""
    request = task["request"]
    artifact = folder / messages.ARTIFACT
    artifact.mkdir()

    on_stage("export")
    trace = Trace(request)
    try:
        expected = trace.run_eager()
        program = trace.export(task["dynamic"])
        _require_callable(program, task)
    except Uncompilable as reason:
        return {"guards": trace.guards(), "declined": str(reason)}
    except Exception as error:
        # Static sizes may still work, and so may another machine.
        if any(task["dynamic"]) or errors.is_lack_of_resources(error):
            raise
        traceback.print_exc()
        return {"guards": trace.guards(), "declined": f"it cannot be traced ({errors.describe(error)['detail']})"}
    casts_to_input = trace.casts_to_input(program)
    precision = task.get("precision", "model")
    lower_precision(program, precision)
    tensors, input_count = [*trace.inputs, *trace.weights], len(trace.inputs)
    (folder / messages.OPERATIONS).write_text(str(len(operations(program))), encoding="utf-8")
    if task["cut"] is not None:
        program, tensors, expected = cut_out(program, tensors, *task["cut"])
        input_count = len(tensors)
    (folder / messages.GRAPH).write_text(program.graph_module.print_readable(print_output=False), encoding="utf-8")

    on_stage("compile")
    build = backends.Build(program, list(tensors), task["recipe"], task["flags"], artifact, on_stage, task["target"])
    handle = backends.builder(task["backend"])(build)

    if task["target"] is None:
        on_stage("trial")
        backend = backends.backend(task["backend"])
        _try(backend.load(artifact, handle, trace.device), tensors, input_count, expected, precision)
        backend.release_memory()

    sizes = size_guards(program, [tensor.shape for tensor in tensors[:input_count]]) if any(task["dynamic"]) else []
    return {
        "guards": {**trace.guards(), "sizes": sizes},
        "recipe": task["recipe"],
        "handle": handle,
        "casts_to_input": casts_to_input,
        **trace.results,
    }


def _require_callable(program: torch.export.ExportedProgram, task: messages.BuildTask) -> None:
    """Only a trace tells what a block calls."""
    device = torch.device(task["request"]["device"])
    for op, name in _CALLS_BACK.items():
        is_called = program.graph.find_nodes(op="call_function", target=op)
        if is_called and not backends.backend(task["backend"]).recipes(device, task["target"])[0].calls_back:
            raise Uncompilable(f"this backend cannot call {name}")


def _try(
    program: backends.Program,
    tensors: list[torch.Tensor],
    input_count: int,
    expected: Sequence[torch.Tensor],
    precision: str,
) -> None:
    originals = [tensor.clone() for tensor in tensors[:input_count]]
    actual = program(list(tensors))
    if not all(map(torch.equal, originals, tensors)):
        raise errors.MismatchError("on random data it wrote to its inputs")
    if all_finite(expected) and not (comparison := compare(actual, expected, originals, precision)).acceptable:
        raise errors.MismatchError(f"on random data {comparison}")
