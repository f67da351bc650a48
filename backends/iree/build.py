"""The worker's half of the IREE backend."""

import torch

from ..interface import Build, Handle
from ..ops.attention import attention
from ..overflow import keep_overflows
from .compiler import compile_module
from .cpu import lowering
from .decompositions import Table, attention_as_products, decompose
from .importer import import_graph
from .recipes import KERNELS, PORTABLE, UNFUSED
from .shapes import describe_outputs
from .targets import WORKER_STACK_BYTES, Target, find_target

_SOURCE_FILE = "graph.mlir"
_MODULE_FILE = "module.vmfb"
# A hoisted constant is copied into the workspace by a command that the runtime refuses on borrowed memory.
_BORROWED_MEMORY = ("--iree-torch-externalize-transients", "--iree-opt-const-expr-hoisting=false")
_KERNEL_STACK = f"--iree-llvmcpu-stack-allocation-limit={WORKER_STACK_BYTES // 2}"


def build(job: Build) -> Handle:
    target = find_target(job.inputs[0].device if job.inputs else torch.device("cpu"), job.target)
    if job.recipe == PORTABLE.name:
        target = Target("vulkan")
    job.on_stage("compile: import")
    keep_overflows(job.program.graph_module)
    graph = decompose(job.program, _rewrites(target, job.recipe))
    outputs = describe_outputs(graph.graph)
    # The source stays in the artifact: the printed command line needs it, and it holds no weights.
    source = job.folder / _SOURCE_FILE
    source.write_text(import_graph(graph), encoding="utf-8")

    job.on_stage("compile")
    required = [*target.compiler_flags(), *_BORROWED_MEMORY, *([_KERNEL_STACK] if job.recipe == KERNELS.name else [])]
    compile_module(source, job.folder / _MODULE_FILE, [*required, *job.flags], job.on_stage)
    return {"module": _MODULE_FILE, "kind": target.kind, "outputs": outputs}


def _rewrites(target: Target, recipe: str) -> Table:
    if recipe == KERNELS.name:
        return lowering.DECOMPOSITIONS
    if recipe == UNFUSED.name or target.kind == "vulkan":  # IREE cannot lower its attention op to SPIR-V
        return {attention: attention_as_products}
    return {}
