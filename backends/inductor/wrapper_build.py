"""The `wrapper` recipe: Inductor's Python wrapper beside its prebuilt kernels."""

import copy
from collections.abc import Collection
from pathlib import Path

import torch
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from ..interface import Build, Handle
from ..overflow import keep_overflows
from .cpp import Compiler, copy_library
from .cpu.library import compile_kernels
from .cpu.rewrites import rewrite
from .flags import REWRITES
from .gpu.int8_build import Int8Kernels
from .gpu.rewrites import rewrite as rewrite_for_gpu
from .processor import this_processor
from .triton_build import compile_triton
from .wrapper_load import CONSTANTS_FILE, WRAPPER_FILE, wrapper_globals
from .wrapper_source import WrapperSource, split_module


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
        compile_fx(graph, inputs)
    except _Generated as generated:
        return generated.source, generated.lowering
    finally:
        GraphLowering.save_output_code = previous_hook
    raise NotImplementedError("the graph computes nothing, so Inductor generated no code")


def build_wrapper(job: Build, rewrites: Collection[str], is_planned: bool = True) -> Handle:
    # The copy shares the program's fake tensors, so whatever Inductor assumes of their sizes lands in its ShapeEnv.
    graph = torch.fx.GraphModule(job.program.graph_module, copy.deepcopy(job.program.graph))
    keep_overflows(graph)
    on_cpu = job.inputs[0].device.type == "cpu"
    with Compiler() as compiler:
        job.on_stage("compile: lower")
        int8 = Int8Kernels(job.inputs[0].device)
        if not on_cpu:
            rewrite_for_gpu(graph, rewrites)
            if "int8_kernels" in rewrites:
                int8.rewrite(graph)
        is_rewritten = on_cpu and rewrite(graph, [name for name in rewrites if name in REWRITES], this_processor())
        tuned = compile_kernels(compiler, this_processor()) if is_rewritten else None
        header = compiler.prefix_header() if on_cpu else None
        source = _lower(graph, job.folder)

        job.on_stage("compile: kernels")
        fused = compiler.fused_library(source.cpp, header) if source.kernels else None
        on_gpu = [compile_triton(name, code, job.folder) for name, code in source.triton.items()]
        launchers = [*(launcher for _, launcher in on_gpu), int8.build(job.folder)]
        python = "\n".join([*launchers, source.python, _planning(job) if is_planned else ""])
        (job.folder / WRAPPER_FILE).write_text(python, encoding="utf-8")
        return {
            "kernels": source.kernels,
            "fused": fused and copy_library(fused.result(), job.folder, "fused"),
            "tuned": tuned and copy_library(tuned.result(), job.folder, "tuned"),
            "binaries": [*(binary for binary, _ in on_gpu), *int8.binaries],
        }


def _planning(job: Build) -> str:
    inputs = [node.meta["val"] for node in job.program.graph.find_nodes(op="placeholder")]
    varying = [index for index, tensor in enumerate(inputs) if not all(isinstance(size, int) for size in tensor.shape)]
    return f"call = planned(call, varying={varying})\n"


def _lower(graph: torch.fx.GraphModule, folder: Path) -> WrapperSource:
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    generated, lowering = _generate(graph, inputs)
    if len(lowering.graph_input_names) != len(inputs):
        raise ValueError("two of the graph's inputs share memory")
    if lowering.mutated_inputs:
        raise ValueError("the graph writes to one of its inputs")
    if lowering.constants:
        torch.save(dict(lowering.constants), folder / CONSTANTS_FILE)
    # torch 2.16 writes Triton kernels into the module as code, with helpers renamed, and keeps the originals here.
    defined = getattr(lowering.wrapper_code, "kernel_sources", {})
    gpu_kernels = {name: source for name, (_, source) in defined.items()}
    dtypes = {buffer.get_name(): str(buffer.get_dtype()) for buffer in lowering.buffers if buffer.has_tensor_output()}
    provided = {*wrapper_globals(), *lowering.constants, "kiln_int8_product", "kiln_int8_fastest"}
    return split_module(generated, provided, gpu_kernels, dtypes)
