"""Rewrites a graph into what torch-tensorrt takes, and refuses what no engine could do."""

import torch

from ..interface import UnsupportedError
from ..ops.attention import as_sdpa, attention, broadcastable_mask
from ..overflow import keep_overflows

_DTYPES = {torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool}


def lower(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """The result has the same symbolic sizes, in the same ShapeEnv."""
    if foreign := {tensor.dtype for tensor in (*input_values(program), *output_values(program))} - _DTYPES:
        raise UnsupportedError(f"Kiln's TensorRT engines take no {' or '.join(sorted(map(str, foreign)))} tensors")
    keep_overflows(program.graph_module)
    lowered: torch.export.ExportedProgram = program.run_decompositions({attention: _attention})
    return lowered


def input_values(program: torch.export.ExportedProgram) -> list[torch.Tensor]:
    return [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]


def output_values(program: torch.export.ExportedProgram) -> list[torch.Tensor]:
    return [node.meta["val"] for node in program.graph.output_node().args[0]]


def _attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float | None, upcast: bool
) -> torch.Tensor:
    if mask is not None:
        # TensorRT's attention broadcasts a mask over batch and heads only.
        mask = broadcastable_mask(mask).expand(-1, -1, q.shape[2], -1)
    return as_sdpa(q, k, v, mask, scale, upcast)
