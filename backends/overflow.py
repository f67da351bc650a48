"""Makes 16-bit values overflow as they do in eager, in a graph that can tell.

Compilers keep such values in fp32 from one fused op to the next. There 60000 + 10000 is finite, so it passes Flux's
`nan_to_num` unchanged, and becomes infinite only when it is stored. A cast would not help, as compilers drop it.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef

aten = torch.ops.aten

_HALVES = (torch.float16, torch.bfloat16)
_CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max", "hardtanh")
_LEAST_GUARDING_BOUND = torch.finfo(torch.float16).max / 4
"""A clamp to a bound from here on is meant to catch an overflow."""
_COPIES = ("copy", "clone", "contiguous", "reshape", "cat", "stack", "to", "_to_copy")
_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d", "conv3d", "convolution")


def keep_overflows(module: GraphModule) -> bool:
    """Changes `module` in place if any of its ops looks for an overflow, and tells whether one does."""
    # Code under autocast is a graph of its own, which one node calls.
    inner = {
        name for name, child in module.named_children() if isinstance(child, GraphModule) and keep_overflows(child)
    }
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    callers = {user for node in module.graph.find_nodes(op="get_attr") if node.target in inner for user in node.users}
    observers = [index for index, node in enumerate(nodes) if node in callers or _observes(node)]
    if not observers:
        return False
    # What is written through a view reaches an observer by no edge of the graph.
    seen = {node for node in nodes[: observers[-1]] if _writes(node)}
    seen.update(source for index in observers for source in nodes[index].all_input_nodes)
    for node in reversed(nodes):
        if node in seen:
            if not _reads_stored_values(node):
                seen.update(node.all_input_nodes)
            if _computes_halves(node):
                _overflow(node)
    module.recompile()
    return True


def _tensor(node: Node) -> torch.Tensor | None:
    value = node.meta.get("val")
    return value if isinstance(value, torch.Tensor) else None


def _operands(node: Node) -> list[torch.Tensor]:
    return [tensor for tensor in map(_tensor, node.all_input_nodes) if tensor is not None]


def _name(node: Node) -> str:
    """Of an ATen op, without the underscore of its form that works in place."""
    is_aten = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"
    return str(node.target).split(".")[1].removesuffix("_") if is_aten else ""


def _writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _observes(node: Node) -> bool:
    if (result := _tensor(node)) is None or not any(operand.is_floating_point() for operand in _operands(node)):
        return False
    if _name(node) in _CLAMPS:
        bounds = (*node.args, *node.kwargs.values())
        return any(isinstance(bound, int | float) and abs(bound) >= _LEAST_GUARDING_BOUND for bound in bounds)
    return _name(node) == "nan_to_num" or result.dtype == torch.bool


def _reads_stored_values(node: Node) -> bool:
    """Products, attention and Kiln's own ops take their operands from memory, where they have been rounded."""
    name = _name(node)
    return name in _PRODUCTS or "attention" in name or not (name or node.target is operator.getitem)


def _computes_halves(node: Node) -> bool:
    result = _tensor(node)
    if result is None or result.dtype not in _HALVES:
        return False
    if _name(node) in _COPIES and all(operand.dtype == result.dtype for operand in _operands(node)):
        return False
    if node.target is operator.getitem:
        node = node.all_input_nodes[0]
    memory = StorageWeakRef(result.untyped_storage())
    is_view = any(StorageWeakRef(operand.untyped_storage()) == memory for operand in _operands(node))
    return bool(_operands(node)) and (_writes(node) or not is_view)


def _pointwise_twin(node: Node) -> Callable[..., torch.Tensor] | None:
    """For an op that works in place, the form that does not."""
    if not (isinstance(node.target, torch._ops.OpOverload) and _writes(node)):
        return None
    twin = getattr(getattr(aten, _name(node), None), node.target._overloadname, None)
    return twin if twin is not None and torch.Tag.pointwise in twin.tags and not twin._schema.is_mutable else None


def _overflow(node: Node) -> None:
    """Ends with a copy in place, so that views of the result and later writes to it stay what they are.

    An op that works in place becomes that copy. Each further write to a view would multiply Inductor's build time.
    """
    result, twin = node.meta["val"], _pointwise_twin(node)
    following = node if twin else node.next
    kind = torch.finfo(result.dtype)
    half_a_step = kind.max * kind.eps / (2 - kind.eps) / 2

    def add(op: Callable[..., torch.Tensor], *arguments: Any, **keywords: Any) -> Node:
        with node.graph.inserting_before(following):
            added = node.graph.call_function(op, arguments, keywords)
        added.meta.update(node.meta)
        values, named = map_arg((arguments, keywords), lambda source: source.meta["val"])
        with result.fake_mode:
            added.meta["val"] = op(*values, **named)
        return added

    wide = add(aten._to_copy.default, add(twin, *node.args, **node.kwargs) if twin else node, dtype=torch.float32)
    overflows = add(aten.ge.Scalar, add(aten.abs.default, wide), kind.max + half_a_step)
    overflowed = add(aten.mul.Tensor, wide, add(aten.where.Scalar, overflows, torch.inf, 1.0))
    if twin:
        node.target, node.args, node.kwargs = aten.copy_.default, (node.args[0], overflowed), {}
    else:
        add(aten.copy_.default, node, overflowed)
