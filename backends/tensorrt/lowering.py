"""Rewrites a graph into what torch-tensorrt takes, and refuses what no engine could do."""

from collections import Counter

import torch
from torch.export.passes import move_to_device_pass

from ...contract.values import dtype_name
from ..interface import UnsupportedError
from ..ops.attention import attention
from ..overflow import keep_overflows
from .bindings import DTYPE_NAMES
from .decompositions import DECOMPOSITIONS

aten = torch.ops.aten

_SAME_VALUES = (aten.view.default, aten.reshape.default, aten.unflatten.int, aten.transpose.int, aten.permute.default)


def lower(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """The result has the same symbolic sizes, in the same ShapeEnv."""
    dtypes = {dtype_name(tensor.dtype) for tensor in (*input_values(program), *output_values(program))}
    if foreign := dtypes - DTYPE_NAMES:
        raise UnsupportedError(f"Kiln's TensorRT engines take no {' or '.join(sorted(foreign))} tensors")
    keep_overflows(program.graph_module)
    _separate_queries(program.graph_module)
    lowered: torch.export.ExportedProgram = program.run_decompositions(dict(DECOMPOSITIONS))
    _spell_out_sizes(lowered.graph_module)
    return lowered


def on_host(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """torch-tensorrt works out a graph's constants on the device that the graph names."""
    return move_to_device_pass(program, "cpu")


def _separate_queries(module: torch.fx.GraphModule) -> None:
    """The builder crashes on two attention layers with one query, as in Wan's cross-attention to text and a picture.

    The later one gets half the query and twice the scale, which rounds nothing.
    """
    uses: Counter[torch.fx.Node] = Counter()
    for node in module.graph.find_nodes(op="call_function", target=attention):
        source = query = node.all_input_nodes[0]
        while source.target in _SAME_VALUES:
            source = source.all_input_nodes[0]
        if factor := uses[source] and 2 ** uses[source]:
            with module.graph.inserting_before(node):
                smaller = module.graph.call_function(aten.mul.Tensor, (query, 1 / factor))
            smaller.meta["val"], scale = query.meta["val"], node.args[4]
            node.update_arg(0, smaller)
            node.update_arg(4, factor * (query.meta["val"].shape[3] ** -0.5 if scale is None else scale))
        uses[source] += 1
    module.recompile()


def _spell_out_sizes(module: torch.fx.GraphModule) -> None:
    """TensorRT takes a size of -1 to vary, and its attention needs to know the number and the width of the heads."""
    for target in (aten.view.default, aten._unsafe_view.default, aten.reshape.default):
        for node in module.graph.find_nodes(op="call_function", target=target):
            sizes = zip(node.args[1], node.meta["val"].shape, strict=True)
            node.update_arg(1, [known if isinstance(known, int) else given for given, known in sizes])
            # A view may hold only for the strides that a card would give.
            node.target = aten.reshape.default
    module.recompile()


def input_values(program: torch.export.ExportedProgram) -> list[torch.Tensor]:
    return [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]


def output_values(program: torch.export.ExportedProgram) -> list[torch.Tensor]:
    return [node.meta["val"] for node in program.graph.output_node().args[0]]
