"""Rewrites a graph into what torch-tensorrt takes, and refuses what no engine could do."""

import torch
from torch.export.passes import move_to_device_pass

from ...contract.values import dtype_name
from ..interface import UnsupportedError
from ..overflow import keep_overflows
from .bindings import DTYPE_NAMES
from .decompositions import DECOMPOSITIONS

aten = torch.ops.aten


def lower(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """The result has the same symbolic sizes, in the same ShapeEnv."""
    dtypes = {dtype_name(tensor.dtype) for tensor in (*input_values(program), *output_values(program))}
    if foreign := dtypes - DTYPE_NAMES:
        raise UnsupportedError(f"Kiln's TensorRT engines take no {' or '.join(sorted(foreign))} tensors")
    keep_overflows(program.graph_module)
    lowered: torch.export.ExportedProgram = program.run_decompositions(dict(DECOMPOSITIONS))
    _spell_out_sizes(lowered.graph_module)
    return lowered


def on_host(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """torch-tensorrt works out a graph's constants on the device that the graph names."""
    return move_to_device_pass(program, "cpu")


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
