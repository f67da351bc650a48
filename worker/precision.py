"""Lowers the precision of a graph's matrix work, when a workflow asks for it. All else keeps the model's."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from ..backends.attention import attention
from ..backends.int8 import int8_linear

_aten = torch.ops.aten
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MATRIX_WORK = {_aten.linear.default, _aten.conv1d.default, _aten.conv2d.default, _aten.conv3d.default, attention}
_INT8_LEAST_ROWS = 32
"""With fewer, quantising the weight costs more than it saves. Such layers also steer whole blocks and need the bits."""
_INT8_MULTIPLE = 8


def lower_precision(program: torch.export.ExportedProgram, precision: str) -> None:
    graph = program.graph
    for node in list(graph.nodes):
        if precision in _HALVES and node.target in _MATRIX_WORK:
            _compute_in(node, _HALVES[precision])
        elif precision == "int8" and node.target is _aten.linear.default and _suits_int8(node):
            node.target = int8_linear
    program.graph_module.recompile()


def _value(node: Any) -> Any:
    return node.meta["val"]


def _suits_int8(node: Node) -> bool:
    source, weight = map(_value, node.args[:2])
    rows = source.numel() // weight.shape[1]
    # With symbolic sizes this becomes a guard, which CUDA needs: its product refuses few rows.
    return not any(size % _INT8_MULTIPLE for size in weight.shape) and bool(rows >= _INT8_LEAST_ROWS)


def _compute_in(node: Node, dtype: torch.dtype) -> None:
    graph, result = node.graph, _value(node)

    def add(target: Callable[..., Any], args: Any, kwargs: Any) -> Node:
        added = graph.call_function(target, args, kwargs)
        added.meta.update(node.meta)
        with result.fake_mode:
            added.meta["val"] = target(*torch.fx.node.map_arg(args, _value), **torch.fx.node.map_arg(kwargs, _value))
        return added

    def cast(source: Node, wanted: torch.dtype) -> Node:
        value = _value(source)
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()) or value.dtype == wanted:
            return source
        return add(_aten._to_copy.default, (source,), {"dtype": wanted})

    assert callable(node.target)
    with graph.inserting_before(node):
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda source: cast(source, dtype))
        node.replace_all_uses_with(cast(add(node.target, args, kwargs), result.dtype))
    graph.erase_node(node)
