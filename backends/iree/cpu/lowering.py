"""Decides which ops go to Kiln's kernels, and stands for such a call in the FX graph."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.attention import as_sdpa, attention
from ..decompositions import Table, as_bias
from . import attention as attention_kernel
from . import products
from .dispatch import Kernel, define
from .tile import MULTIPLIES_PAIRS, SQUARE

aten = torch.ops.aten

_FEWEST_TOKENS = 12
"""Below this most lanes would idle, and reading the weight is all the work there is."""
_MOST_TAPS = 256

# The pack can be imported twice in one process, under ComfyUI's name for it and under its own.
if not hasattr(torch.ops.kiln, "iree_kernel"):
    torch.library.define(
        "kiln::iree_kernel",
        "(str name, int[] settings, Tensor like, Tensor a, Tensor b, Tensor c, Tensor? d) -> Tensor",
    )
    torch.library.register_fake("kiln::iree_kernel", lambda name, settings, like, *_: like.new_empty(like.shape))

KERNEL_CALL = torch.ops.kiln.iree_kernel.default


def definition(call: torch.fx.Node, symbol: str) -> str:
    """The MLIR of a function `symbol` that does the work of a KERNEL_CALL, given the call's tensors."""
    arguments: Any = call.args
    name, settings, *operands = arguments
    kernels: dict[str, Kernel] = {
        "attention": attention_kernel.attention,
        "linear": products.linear,
        "convolution": functools.partial(products.convolution, stride=settings[:2], padding=settings[2:]),
    }
    return define(symbol, kernels[name], [operand.meta["val"] for operand in operands if operand is not None])


def _call(name: str, shape: Sequence[int], *operands: Tensor, settings: Sequence[int] = ()) -> Tensor:
    like = operands[0].new_empty(shape, dtype=torch.float32)
    result: Tensor = KERNEL_CALL(name, settings, like, *[*operands, None][:4])
    return result


def _bias_for(weight: Tensor, bias: Tensor | None) -> Tensor:
    return weight.new_zeros(weight.shape[0], dtype=torch.float32) if bias is None else bias.float()


def _fits(*tensors: Tensor) -> bool:
    return all(tensor.dtype in (torch.float32, torch.float16, torch.bfloat16) for tensor in tensors)


def _is_static(*sizes: int) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _example(size: Any) -> int:
    """Comparing the symbol itself would narrow the sizes that the artifact accepts."""
    return size if isinstance(size, int) else int(size.node.hint)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, upcast: bool) -> Tensor:
    batch, heads, tokens, width = q.shape
    widths = width, v.shape[3]
    if not (_fits(q, k, v) and _is_static(*widths) and max(widths) <= attention_kernel.WIDEST_HEAD):
        return as_sdpa(q, k, v, mask, scale, upcast)
    operands = [
        q.float() * (width**-0.5 if scale is None else scale),
        *(x.float().expand(batch, heads, -1, -1) for x in (k, v)),
    ]
    if mask is not None:
        operands.append(as_bias(mask))
    return _call("attention", (batch, tokens, heads, v.shape[3]), *operands).to(q.dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not (_fits(x, weight) and weight.ndim == 2 and _is_static(*weight.shape)):
        return NotImplemented
    outputs, inputs = weight.shape
    if _example(x.numel()) < _FEWEST_TOKENS * inputs:
        sums = (x.float().unsqueeze(-2) * weight.float()).sum(-1)
        return (sums if bias is None else sums + bias.float()).to(x.dtype)
    if outputs % SQUARE or inputs % SQUARE:
        return NotImplemented
    in_pairs = MULTIPLIES_PAIRS and x.dtype == weight.dtype == torch.bfloat16 and inputs % (2 * SQUARE) == 0
    factors = (x, weight) if in_pairs else (x.float(), weight.float())
    return _call("linear", (*x.shape[:-1], outputs), *factors, _bias_for(weight, bias)).to(x.dtype)


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    is_plain = not transposed and groups == 1 and set(dilation) == {1}
    if not (is_plain and _fits(x, weight) and _is_static(*weight.shape) and weight[0, 0].numel() <= _MOST_TAPS):
        return NotImplemented
    axes = x.ndim - 2
    stride, padding = ([*values] * (axes // len(values)) for values in (stride, padding))  # one can stand for all
    if axes == 2:
        return _convolve_images(x, weight, bias, stride, padding)
    if axes == 3 and (weight.shape[2], stride[0], padding[0]) == (1, 1, 0):  # each frame on its own
        frames = x.transpose(1, 2).flatten(0, 1)
        frames = _convolve_images(frames, weight.squeeze(2), bias, stride[1:], padding[1:])
        return frames.unflatten(0, (x.shape[0], x.shape[2])).transpose(1, 2).contiguous()
    return NotImplemented


def _convolve_images(x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]) -> Tensor:
    image = [(x.shape[2 + axis] + 2 * padding[axis] - weight.shape[2 + axis]) // stride[axis] + 1 for axis in (0, 1)]
    operands = x.float(), weight.float(), _bias_for(weight, bias)
    return _call("convolution", (x.shape[0], weight.shape[0], *image), *operands, settings=stride + padding).to(x.dtype)


DECOMPOSITIONS: Table = {attention: _attention, aten.linear.default: _linear, aten.convolution.default: _convolution}
