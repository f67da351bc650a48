"""Replaces the heavy ops of a graph with Kiln's kernels, where this processor gains by it."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ...ops.attention import attention, broadcastable_mask
from ...ops.int8 import int8_linear
from ...ops.packed_linear import packed_linear
from ..processor import Processor
from . import ops
from .calls import COMPUTE_TYPES, LONGEST_STRIDE, STORAGE_TYPES, suits_winograd

aten = torch.ops.aten

_CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten._to_copy.default)


def _value(node: Node) -> torch.Tensor:
    value: torch.Tensor = node.meta["val"]
    return value


def _arguments(node: Node) -> dict[str, Any]:
    """By their names in the op's schema, with defaults."""
    assert isinstance(node.target, torch._ops.OpOverload)
    schema = node.target._schema.arguments
    given = {argument.name: value for argument, value in zip(schema, node.args, strict=False)}
    return {argument.name: argument.default_value for argument in schema} | given | dict(node.kwargs)


def _is_unchanged_cast(node: Node) -> bool:
    return node.target in _CASTS and all(user.target in _READERS for user in node.users)


def _as_stored(weight: Node | None) -> Node | None:
    """The kernels convert as they read, which saves writing a copy of the weight in each call."""
    if weight is None or not _is_unchanged_cast(weight):
        return weight
    source = weight.all_input_nodes[0]
    # A lowered precision casts a second time. The first cast lost nothing if it made float32.
    if _is_unchanged_cast(source) and _value(source).dtype == torch.float32:
        source = source.all_input_nodes[0]
    return source if source.op == "placeholder" and _value(source).dtype in STORAGE_TYPES else weight


def _layer_operands(arguments: dict[str, Any]) -> tuple[Node | None, ...]:
    return arguments["input"], _as_stored(arguments["weight"]), _as_stored(arguments["bias"])


def _is_plain_layer(arguments: dict[str, Any], weight_dimensions: int) -> bool:
    weight, bias = _value(arguments["weight"]), arguments["bias"]
    return (
        weight.ndim == weight_dimensions
        and all(isinstance(size, int) and size > 0 for size in weight.shape)
        and (bias is None or tuple(_value(bias).shape) == (weight.shape[0],))
    )


def _suits(dtype: torch.dtype, processor: Processor) -> bool:
    """torch's own kernels reach the matrix unit of a processor that has one, and Kiln's do not."""
    return dtype in COMPUTE_TYPES and not (dtype == torch.bfloat16 and processor.has_amx)


def _linear(node: Node, processor: Processor) -> Node | None:
    arguments = _arguments(node)
    operands = _layer_operands(arguments)
    is_all_float32 = {_value(operand).dtype for operand in operands if operand is not None} == {torch.float32}
    mkl_is_at_its_best = is_all_float32 and not processor.is_amd
    if mkl_is_at_its_best or not _is_plain_layer(arguments, 2):
        return None
    return node.graph.call_function(ops.linear, operands)


def _int8_linear(node: Node, processor: Processor) -> Node | None:
    arguments = _arguments(node)
    if processor.has_amx or not _is_plain_layer(arguments, 2):
        return None
    arguments["bias"] = _as_stored(arguments["bias"])
    return node.graph.call_function(ops.int8_linear, tuple(arguments.values()))


def _packed_linear(node: Node, processor: Processor) -> Node | None:
    return node.graph.call_function(ops.packed_linear, tuple(_arguments(node).values()))


def _per_axis(values: list[int]) -> list[int]:
    """Of the last two axes. One value stands for all."""
    return [*values, *values][-2:]


def _convolution(node: Node, processor: Processor) -> Node | None:
    arguments = _arguments(node)
    if arguments["groups"] != 1 or set(arguments["dilation"]) != {1} or max(arguments["stride"]) > LONGEST_STRIDE:
        return None
    is_video = node.target is aten.conv3d.default
    if _value(node).ndim != 4 + is_video or not _is_plain_layer(arguments, 4 + is_video):
        return None
    geometry = _per_axis(arguments["stride"]), _per_axis(arguments["padding"])
    takes_each_frame = (arguments["stride"][0], arguments["padding"][0]) == (1, 0)
    if is_video and not (takes_each_frame and suits_winograd(_value(arguments["weight"]).shape, *geometry)):
        return None
    result = node.graph.call_function(ops.convolution, (*_layer_operands(arguments), *geometry))
    if not _value(node).is_contiguous():  # a later view may rely on the layout
        layout = torch.channels_last_3d if is_video else torch.channels_last
        return node.graph.call_function(aten.contiguous.default, (result,), {"memory_format": layout})
    return result


def _is_additive(mask: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> bool:
    if mask.dtype not in COMPUTE_TYPES or mask.ndim not in (2, 3, 4):
        return False
    *sizes, keys = broadcastable_mask(mask).shape
    return keys == k.shape[2] and all(size in (1, full) for size, full in zip(sizes, q.shape, strict=False))


def _attention(node: Node, processor: Processor) -> Node | None:
    arguments = _arguments(node)
    q, k, v = (_value(arguments[name]) for name in "qkv")
    mask, scale = arguments["mask"], arguments["scale"]
    has_equal_heads = q.shape[:2] == k.shape[:2] == v.shape[:2]
    has_positive_scale = scale is None or (isinstance(scale, float) and scale > 0)
    if not (has_equal_heads and has_positive_scale and q.dtype == k.dtype == v.dtype):
        return None
    if mask is not None and not _is_additive(_value(mask), q, k):
        return None
    return node.graph.call_function(ops.attention, tuple(arguments.values()))


def _gelu(node: Node, processor: Processor) -> Node | None:
    """0.5·x·(1 + tanh u) is x·sigmoid 2u, and the vector exponential is several times faster than tanh."""
    arguments = _arguments(node)
    if arguments["approximate"] != "tanh":
        return None
    call, slope = node.graph.call_function, 2 * math.sqrt(2 / math.pi)
    x = call(aten.to.dtype, (arguments["self"], torch.float32))
    cubic_term = call(aten.mul.Tensor, (call(aten.mul.Tensor, (x, x)), slope * 0.044715))
    twice_u = call(aten.mul.Tensor, (x, call(aten.add.Tensor, (cubic_term, slope))))
    return call(aten.to.dtype, (call(aten.mul.Tensor, (x, call(aten.sigmoid.default, (twice_u,)))), _value(node).dtype))


def _widen(node: Node, processor: Processor) -> Node | None:
    """For what the other rewrites have left: torch's fp16 kernels take several times as long as its fp32 ones."""
    if _value(node).dtype != torch.float16:
        return None
    call = node.graph.call_function

    def widened(operand: Node) -> Node:
        is_half = getattr(operand.meta["val"], "dtype", None) == torch.float16
        return call(aten.to.dtype, (operand, torch.float32)) if is_half else operand

    assert callable(node.target)
    return call(aten.to.dtype, (call(node.target, *map_arg((node.args, node.kwargs), widened)), torch.float16))


_REWRITES: dict[str, tuple[Collection[torch._ops.OpOverload], Callable[[Node, Processor], Node | None]]] = {
    "linear": ([aten.linear.default], _linear),
    "packed_linear": ([packed_linear], _packed_linear),
    "int8_linear": ([int8_linear], _int8_linear),
    "convolution": ([aten.conv2d.default, aten.conv3d.default], _convolution),
    "attention": ([attention], _attention),
    "gelu": ([aten.gelu.default], _gelu),
    "widen": ([aten.linear.default, aten.conv1d.default, aten.conv2d.default, aten.conv3d.default, attention], _widen),
}

_READERS = (aten.linear.default, int8_linear, aten.conv2d.default, aten.conv3d.default, aten._to_copy.default)


def rewrite(module: GraphModule, names: Collection[str], processor: Processor) -> bool:
    """Changes `module` in place, and tells whether it now calls any of Kiln's kernels."""
    for name in names if processor.is_x86 else ():
        targets, replace = _REWRITES[name]
        for node in [node for node in module.graph.nodes if node.target in targets]:
            with module.graph.inserting_before(node):
                replacement = replace(node, processor) if _suits(_value(node).dtype, processor) else None
            if replacement is not None:
                replacement.meta["val"] = _value(node)
                node.replace_all_uses_with(replacement)
                module.graph.erase_node(node)
    module.recompile()
    return any(node.target in ops.ALL for node in module.graph.nodes)
