"""Lowers the precision of a graph's matrix work, when a workflow asks for it. All else keeps the model's."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node
from torch.utils._pytree import tree_structure

from ..backends.ops.attention import attention
from ..backends.ops.int8 import group_for, int8_linear

_aten = torch.ops.aten
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MATRIX_WORK = {_aten.linear.default, _aten.conv1d.default, _aten.conv2d.default, _aten.conv3d.default, attention}
_CASTS = (_aten.to.dtype, _aten.to.device, _aten.to.dtype_layout, _aten._to_copy.default)
_INT8_LEAST_ROWS = 32
"""Layers with fewer take little time. They also steer whole blocks, and need the bits."""
_INT8_MULTIPLE = 8


def lower_precision(program: torch.export.ExportedProgram, precision: str, input_count: int = 0) -> list[int]:
    """Returns the positions of the weights that the program now takes in 8 bits, as `with_int8_copies` lays them out.

    Its first `input_count` tensors are activations.
    """
    graph = program.graph
    for node in [node for node in graph.nodes if precision in _HALVES and node.target in _MATRIX_WORK]:
        _compute_in(node, _HALVES[precision])
    weights = list(enumerate(graph.find_nodes(op="placeholder")))[input_count:] if precision == "int8" else []
    copies = [position for position, weight in weights if _take_in_int8(program, weight)]
    program.graph_module.recompile()
    return copies


def _value(node: Any) -> Any:
    return node.meta["val"]


def _comes_from_attention(node: Node) -> bool:
    """In trained transformers, the layer after attention adds the most error for its work (docs/precision.md)."""
    while isinstance(node.target, torch._ops.OpOverload) or node.target is operator.getitem:
        if "attention" in str(node.target):
            return True
        sources = [source for source in node.all_input_nodes if not isinstance(_value(source), torch.SymInt)]
        if len(sources) != 1:
            break
        (node,) = sources
    return False


def _suits_int8(node: Node) -> bool:
    source, weight = map(_value, node.args[:2])
    if weight.ndim != 2 or not all(isinstance(size, int) and size % _INT8_MULTIPLE == 0 for size in weight.shape):
        return False
    if _comes_from_attention(node.all_input_nodes[0]):
        return False
    # With symbolic sizes this becomes a guard.
    return bool(source.numel() // weight.shape[1] >= _INT8_LEAST_ROWS)


def _take_in_int8(program: torch.export.ExportedProgram, weight: Node) -> bool:
    """Only if linear layers are all that use it, since the program no longer gets the weight itself."""
    casts, layers = [weight], []
    for source in casts:
        for user in source.users:
            if user.target in _CASTS:
                casts.append(user)
            elif user.target is _aten.linear.default and user.args[1] is source and _suits_int8(user):
                layers.append(user)
            elif user.target is not _aten._assert_tensor_metadata.default:
                return False
    if not layers:
        return False
    value = _value(weight)
    with value.fake_mode:
        weight.meta["val"] = value.new_empty(value.shape, dtype=torch.int8)
        scales = _append_input(program, f"{weight.name}_scales", value.new_empty(value.shape[:1], dtype=torch.float32))
    weight.meta.pop("tensor_meta", None)
    for layer in layers:
        bias = layer.args[2] if len(layer.args) > 2 else None
        layer.target, layer.args = int8_linear, (layer.args[0], weight, scales, bias, group_for(value.shape[1]))
    for source in reversed(casts):
        for user in [user for user in source.users if user not in layers]:
            program.graph.erase_node(user)
    return True


def _append_input(program: torch.export.ExportedProgram, name: str, value: torch.Tensor) -> Node:
    graph = program.graph
    placeholders = graph.find_nodes(op="placeholder")
    with graph.inserting_after(placeholders[-1]):
        node: Node = graph.placeholder(name)
    node.meta["val"] = value
    program.graph_signature.input_specs.append(InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None))
    signature = program.module_call_graph[0].signature
    assert signature is not None
    signature.in_spec = tree_structure(((0,) * (len(placeholders) + 1), {}))
    signature.forward_arg_names = program.example_inputs = None
    return node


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
