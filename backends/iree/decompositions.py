"""Rewrites a graph into the ops that IREE's torch front end lowers well."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.attention import as_sdpa, attention, broadcastable_mask

aten = torch.ops.aten

Table = dict[Any, Callable[..., Any]]

_KEPT_WHOLE = (aten.scaled_dot_product_attention.default, aten.upsample_nearest2d.vec)


def _widened(x: Tensor) -> Tensor:
    """Eager kernels compute in fp32 and round once; IREE would round after every step."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _mean(x: Tensor, trailing_dims: int) -> Tensor:
    return x.sum(list(range(x.ndim - trailing_dims, x.ndim)), keepdim=True) / math.prod(x.shape[-trailing_dims:])


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    centred = _widened(x) - _mean(_widened(x), len(shape))
    return _scaled(centred * torch.rsqrt(_mean(centred * centred, len(shape)) + eps), weight, bias).to(x.dtype)


def _group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    batch, channels, *image = x.shape
    per_channel = (channels, *[1] * len(image))

    def group_mean(values: Tensor) -> Tensor:
        """Channel by channel first: IREE would try to hold a whole group in a GPU's shared memory."""
        sums = values.sum(list(range(2, x.ndim))) if image else values
        means = sums.reshape(batch, groups, -1).sum(2, keepdim=True) / (channels // groups * math.prod(image))
        return means.expand(-1, -1, channels // groups).reshape(batch, *per_channel)

    centred = _widened(x) - group_mean(_widened(x))
    weight, bias = (None if part is None else part.reshape(per_channel) for part in (weight, bias))
    return _scaled(centred * torch.rsqrt(group_mean(centred * centred) + eps), weight, bias).to(x.dtype)


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    wide = _widened(x)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    return _scaled(wide * torch.rsqrt(_mean(wide * wide, len(shape)) + eps), weight, None).to(x.dtype)


def _silu(x: Tensor) -> Tensor:
    wide = _widened(x)
    return (wide * torch.sigmoid(wide)).to(x.dtype)


def _gelu(x: Tensor, approximate: str = "none") -> Any:
    return NotImplemented if x.dtype.itemsize >= 4 else aten.gelu(x.float(), approximate=approximate).to(x.dtype)


def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    """torch's own version makes strided views, which IREE turns into gathers."""
    return [aten.slice(x, dim, sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]


def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


def _squeeze(x: Tensor, dims: Sequence[int]) -> Tensor:
    named = {dim % max(x.ndim, 1) for dim in dims}
    return x.reshape([size for dim, size in enumerate(x.shape) if dim not in named or size != 1])


def _addcmul(x: Tensor, first: Tensor, second: Tensor, value: float = 1) -> Tensor:
    product = _widened(first) * _widened(second)
    dtype = torch.promote_types(x.dtype, torch.promote_types(first.dtype, second.dtype))
    return (_widened(x) + (product if value == 1 else product * value)).to(dtype)


def _nearest_exact(x: Tensor, size: Sequence[int] | None, scales: Sequence[float] | None) -> Any:
    """By whole factors it is plain `nearest`, which IREE imports with symbolic sizes too."""
    if scales is None or any(scale % 1 for scale in scales):
        return NotImplemented
    return aten.upsample_nearest2d.vec(x, size, scales)


def attention_as_products(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, upcast: bool
) -> Tensor:
    """Builds where IREE's attention op does not, but holds all scores in memory. They can overflow fp16."""
    scores = (_widened(q) * (q.shape[3] ** -0.5 if scale is None else scale)) @ _widened(k).transpose(2, 3)
    if mask is not None:
        scores = scores + as_bias(mask)
    # The floors make a query whose keys are all masked give zeros.
    weights = torch.exp(scores - scores.amax(3, keepdim=True).clamp(min=torch.finfo(scores.dtype).min))
    result = (weights @ _widened(v)) / weights.sum(3, keepdim=True).clamp(min=1)
    return result.to(q.dtype).transpose(1, 2).contiguous()


def as_bias(mask: Tensor) -> Tensor:
    """What a mask adds to the attention scores."""
    return broadcastable_mask(torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask.float())


_COMMON: Table = {
    attention: as_sdpa,
    aten.layer_norm.default: _layer_norm,
    aten.group_norm.default: _group_norm,
    aten.rms_norm.default: _rms_norm,
    aten.silu.default: _silu,
    aten.gelu.default: _gelu,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.unbind.int: _unbind,
    aten.squeeze.dims: _squeeze,
    aten.addcmul.default: _addcmul,
    aten._upsample_nearest_exact2d.vec: _nearest_exact,
}


def decompose(program: torch.export.ExportedProgram, for_target: Table) -> torch.fx.GraphModule:
    table = torch.export.default_decompositions()
    for op in _KEPT_WHOLE:
        table.pop(op, None)
    table.update({**_COMMON, **for_target})
    module: torch.fx.GraphModule = program.run_decompositions(table).graph_module
    # The server's guards have checked all that these assert.
    for node in reversed(module.graph.nodes):
        if node.op == "call_function" and not node.users:
            module.graph.erase_node(node)
    return module
