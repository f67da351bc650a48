"""The `draft` recipe: the graph as it was traced, with Kiln's CPU kernels for its heavy ops and nothing fused."""

import copy
from collections.abc import Collection

import torch
from torch.fx import Graph, GraphModule

from ..interface import Build, Handle
from .cpp import Compiler, copy_library
from .cpu import ops
from .cpu.library import compile_kernels
from .cpu.rewrites import rewrite
from .flags import REWRITES
from .processor import this_processor
from .wrapper_load import WRAPPER_FILE, wrapper_globals
from .wrapper_source import from_graph

aten = torch.ops.aten


def build_draft(job: Build, rewrites: Collection[str]) -> Handle:
    module = GraphModule(job.program.graph_module, copy.deepcopy(job.program.graph))
    # These would keep alive the casts that a rewrite makes needless.
    for node in module.graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        module.graph.erase_node(node)
    if not rewrite(module, [name for name in rewrites if name in REWRITES], this_processor()):
        raise NotImplementedError("a draft of this graph would only repeat what eager does")
    _make_operands_contiguous(module.graph)
    module.graph.eliminate_dead_code()
    (job.folder / WRAPPER_FILE).write_text(from_graph(module.graph, wrapper_globals()), encoding="utf-8")
    job.on_stage("compile: kernels")
    with Compiler() as compiler:
        library = compile_kernels(compiler, this_processor()).result()
    return {"kernels": {}, "fused": None, "tuned": copy_library(library, job.folder, "tuned"), "binaries": []}


def _make_operands_contiguous(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target in ops.ALL and torch.Tag.needs_contiguous_strides in node.target.tags:
            for operand in [
                each for each in node.all_input_nodes if not isinstance(each.meta.get("val"), torch.SymInt)
            ]:
                with graph.inserting_before(node):
                    node.replace_input_with(operand, graph.call_function(aten.contiguous.default, (operand,)))
