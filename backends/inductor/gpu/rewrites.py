"""Chooses the form of each norm, convolution and attention of a graph."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...ops.attention import attention
from . import forms

aten = torch.ops.aten

Form = Callable[..., torch.Tensor]

_ALIGNMENT = 8
"""cuBLAS is at its best only if each row of a 16-bit matrix has a multiple of this many elements."""


def _value(node: Node) -> torch.Tensor:
    value: torch.Tensor = node.meta["val"]
    return value


def _is_input(node: Node) -> bool:
    while node.target is aten.clone.default:
        node = node.all_input_nodes[0]
    return node.op == "placeholder"


def _feeds_convolution(node: Node) -> bool:
    return any(user.target is aten.conv2d.default for user in node.users)


def _is_aligned(*lengths: int) -> bool:
    return all(statically_known_true(length % _ALIGNMENT == 0) for length in lengths)


def _is_dense(result: torch.Tensor, arguments: dict[str, Any]) -> bool:
    return result.ndim == 4 and arguments["groups"] == 1


def _may_be_product(result: torch.Tensor, arguments: dict[str, Any]) -> bool:
    """In fp32, torch gives convolutions the tensor cores and keeps them from matrix products."""
    is_half = result.dtype in (torch.float16, torch.bfloat16)
    is_plain = _is_dense(result, arguments) and set(arguments["dilation"]) == {1}
    return is_half and is_plain and _is_aligned(*_value(arguments["weight"]).shape[:2])


def _group_norm(node: Node, arguments: dict[str, Any]) -> Form | None:
    result = _value(node)
    return forms.group_norm if result.ndim > 2 and result.dtype != torch.float64 else None


def _pointwise(node: Node, arguments: dict[str, Any]) -> Form | None:
    result = _value(node)
    is_pointwise = {*_value(arguments["weight"]).shape[2:], *arguments["stride"]} == {1} and not any(
        arguments["padding"]
    )
    if not (is_pointwise and _may_be_product(result, arguments)):
        return None
    if _is_input(arguments["input"]) and _is_aligned(result.shape[2] * result.shape[3]):
        return forms.pointwise_convolution_of_input
    return forms.pointwise_convolution


def _patches(node: Node, arguments: dict[str, Any]) -> Form | None:
    """Deep in a UNet, an image's patches take far fewer bytes than a transposed copy of the filters."""
    result = _value(node)
    if not _may_be_product(result, arguments) or not all(
        isinstance(size, int) for size in _value(arguments["input"]).shape
    ):
        return None
    pixels = result.numel() // result.shape[1]
    return forms.patch_convolution if 2 * pixels <= result.shape[1] and _is_aligned(pixels) else None


def _channels_last(node: Node, arguments: dict[str, Any]) -> Form | None:
    return forms.channels_last_convolution if _is_dense(_value(node), arguments) else None


def _joined_channels(node: Node, arguments: dict[str, Any]) -> Form | None:
    are_images = all(_value(part).ndim == 4 for part in arguments["tensors"])
    return forms.joined_channels if are_images and arguments["dim"] == 1 and _feeds_convolution(node) else None


def _fastest_attention(node: Node, arguments: dict[str, Any]) -> Form | None:
    return forms.fastest_attention


_REWRITES = {
    "group_norm": (aten.group_norm.default, _group_norm),
    "joined_channels": (aten.cat.default, _joined_channels),
    "pointwise": (aten.conv2d.default, _pointwise),
    "patches": (aten.conv2d.default, _patches),
    "channels_last": (aten.conv2d.default, _channels_last),
    "fastest_attention": (attention, _fastest_attention),
}
"""The first that takes a node has it."""


def _in_format(form: Form, memory_format: torch.memory_format) -> Form:
    """Later views rely on the op's strides. Inductor folds this copy into whatever reads it."""

    def rewritten(**arguments: Any) -> torch.Tensor:
        return form(**arguments).contiguous(memory_format=memory_format)

    return rewritten


def rewrite(module: GraphModule, names: Collection[str]) -> None:
    """Changes `module` in place."""
    for name, (target, choose) in _REWRITES.items():
        for node in module.graph.find_nodes(op="call_function", target=target) if name in names else ():
            normalized = node.normalized_arguments(module, normalize_to_only_use_kwargs=True)
            assert normalized is not None
            if form := choose(node, normalized.kwargs):
                with module.graph.inserting_before(node):
                    rewritten = _in_format(form, suggest_memory_format(_value(node)))
                    replacement = module.graph.call_function(rewritten, kwargs=normalized.kwargs)
                replacement.meta["val"] = _value(node)
                node.replace_all_uses_with(replacement)
                module.graph.erase_node(node)
    module.recompile()
