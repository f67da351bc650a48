"""The `wrapper` recipe: Inductor's Python wrapper beside a library of its kernels."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from ..interface import Handle
from .cpp import compile_library
from .wrapper_load import CONSTANTS_FILE, WRAPPER_FILE, wrapper_globals
from .wrapper_source import split_module

_SETTINGS = {
    "allow_buffer_reuse": False,  # it keeps a dead buffer until one of the same size is needed; the pool does better
    "cpp.descriptive_names": False,
}


class _Generated(BaseException):
    """Stops Inductor before it compiles its kernels one by one. Inductor would wrap an Exception."""

    def __init__(self, source: str, lowering: GraphLowering) -> None:
        self.source = source
        self.lowering = lowering


def _stop_with(source: str) -> None:
    raise _Generated(source, V.graph)


def _generate(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> tuple[str, GraphLowering]:
    previous_hook, GraphLowering.save_output_code = GraphLowering.save_output_code, _stop_with
    try:
        with config.patch(_SETTINGS):
            compile_fx(graph, inputs)
    except _Generated as generated:
        return generated.source, generated.lowering
    finally:
        GraphLowering.save_output_code = previous_hook
    raise NotImplementedError("the graph computes nothing, so Inductor generated no code")


def build_wrapper(
    graph: torch.fx.GraphModule, inputs: list[torch.Tensor], folder: Path, on_stage: Callable[[str], None]
) -> Handle:
    on_stage("lower")
    generated, lowering = _generate(graph, inputs)
    if lowering.mutated_inputs:
        raise ValueError("the graph writes to one of its inputs")
    source = split_module(generated, {*wrapper_globals(), *lowering.constants})
    (folder / WRAPPER_FILE).write_text(source.python, encoding="utf-8")
    if lowering.constants:
        torch.save(dict(lowering.constants), folder / CONSTANTS_FILE)

    on_stage("compile")
    return {
        "kernels": source.kernels,
        "library": compile_library(source.cpp, folder, "fused") if source.kernels else None,
        "has_constants": bool(lowering.constants),
    }
