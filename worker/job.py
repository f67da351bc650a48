"""One build, from the request to an artifact that has run once or, without the card, is ready for its trial."""

import contextlib
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental import _config as symbolic_config

from .. import backends
from ..backends.described_card import answering_for
from ..contract import Uncompilable, messages
from ..contract.comparison import ROUNDING_LAYERS
from ..contract.packs import source_digest
from .cut import cut_out, operations
from .precision import lower_precision
from .size_guards import size_guards
from .skeleton import Unimportable
from .source_paths import blank_source_paths
from .torch_attention import refuse_open_choice
from .trace import Trace
from .trial import first_run
from .trial_plan import plan_trial

_CALLS_BACK = {
    "kiln::opaque_linear": "layers that have their own way to multiply",
    "kiln::opaque_attention": "the attention function that was chosen",
    "kiln::opaque_call": "a bypass LoRA or one of comfy_kitchen's kernels",
    "comfy_kitchen::": "comfy_kitchen's kernels",
}


@torch.no_grad()
def run(task: messages.BuildTask, folder: Path, on_stage: Callable[[str], None]) -> dict[str, Any]:
    """The record to store: guards with either a built artifact or the reason why such calls stay uncompiled."""
    with contextlib.ExitStack() as stack:
        if "card" in task:
            stack.enter_context(answering_for(task["card"], torch.device(task["request"]["device"]).index))
        if task.get("any_batch"):
            # torch otherwise assumes that a size which varies is at least 2, and writes no guard that says so.
            stack.enter_context(symbolic_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        return _build(task, folder, on_stage)


def _build(task: messages.BuildTask, folder: Path, on_stage: Callable[[str], None]) -> dict[str, Any]:
    request, card = task["request"], task.get("card")
    artifact = folder / messages.ARTIFACT
    artifact.mkdir()

    on_stage("export")
    try:
        trace = Trace(request, is_fake=card is not None)
    except Unimportable as reason:
        traceback.print_exc()
        source = [reason.module, source_digest(reason.module)]
        guards: dict[str, list[Any]] = {name: [] for name in messages.Guards.__annotations__}
        return {"guards": guards, "declined": str(reason), "unimportable": source}
    try:
        expected = trace.run_eager()
        program = trace.export(task["dynamic"])
    except Uncompilable as reason:
        # A decline is kept for good, so any other error is a failure, which a retry forgets.
        return {"guards": trace.guards(), "declined": str(reason)}
    called = _called_back(program)
    needs = called or ("the kernels of quantised layers" if trace.has_packed_layers else None)
    calls_back = backends.calls_back(task["backend"])
    if card and calls_back:
        # The other backends bring their own attention.
        refuse_open_choice(program)
    if needs and not calls_back:
        return {"guards": trace.guards(), "declined": f"this backend cannot call {needs}", "calls_back": True}
    casts = trace.casts(program)
    precision = task.get("precision", "model")
    input_count = len(trace.inputs)
    copies = lower_precision(program, precision, input_count)
    tensors = [*trace.inputs, *trace.weights_for_program(copies)]
    (folder / messages.OPERATIONS).write_text(str(len(operations(program))), encoding="utf-8")
    if task["cut"] is not None:
        program, tensors, expected = cut_out(program, tensors, *task["cut"], trace.tensor_mode)
        input_count = len(tensors)
    (folder / messages.GRAPH).write_text(program.graph_module.print_readable(print_output=False), encoding="utf-8")

    on_stage("compile")
    build = backends.Build(
        program, list(tensors), task["recipe"], task["flags"], artifact, on_stage, task["target"], card
    )
    handle = backends.builder(task["backend"])(build)
    blank_source_paths(artifact)

    if task["target"] is None and card is None:
        on_stage("trial")
        backend = backends.backend(task["backend"])
        allowed = ROUNDING_LAYERS if trace.has_rounding_layers else precision
        first_run(backend, artifact, handle, tensors[:input_count], tensors[input_count:], expected, allowed)

    shapes, least = [tensor.shape for tensor in tensors[:input_count]], 1 if task.get("any_batch") else 2
    sizes = size_guards(program, shapes, least) if any(task["dynamic"]) else []
    return {
        "guards": {**trace.guards(), "sizes": sizes},
        "recipe": task["recipe"],
        "handle": handle,
        "casts": casts,
        "int8_copies": copies,
        "has_packed_layers": trace.has_packed_layers,
        "calls_back": called is not None,
        **trace.results,
        **({"trial": plan_trial(program, request, sizes, copies)} if card and task["cut"] is None else {}),
    }


def _called_back(program: torch.export.ExportedProgram) -> str | None:
    """The first thing that only Python can do for this block. Only a trace tells."""
    names = [node.target.name() for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    return next((what for start, what in _CALLS_BACK.items() if any(name.startswith(start) for name in names)), None)
