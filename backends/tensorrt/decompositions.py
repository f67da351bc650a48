"""Ops that torch-tensorrt cannot convert where sizes vary, in terms of ops that it can."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from ..ops.attention import as_sdpa, attention, broadcastable_mask

aten = torch.ops.aten

_LEFT_OUT = torch.finfo(torch.float32).min


def _attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float | None, upcast: bool
) -> torch.Tensor:
    attend = _upcast_attention if upcast and q.dtype != torch.float32 else _native_attention
    if mask is None:
        return attend(q, k, v, None, scale)
    mask = broadcastable_mask(mask)
    # Torch gives zeros for a query whose keys are all hidden, where a softmax gives NaN or the values' mean.
    is_seen = mask if mask.dtype == torch.bool else mask > -torch.inf
    sees_a_key = is_seen.float().amax(3, keepdim=True).transpose(1, 2) > 0
    return torch.where(sees_a_key, attend(q, k, v, mask, scale), q.new_zeros(()))


def _native_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float | None
) -> torch.Tensor:
    # TensorRT's attention broadcasts a mask over batch and heads only.
    return as_sdpa(q, k, v, None if mask is None else mask.expand(-1, -1, q.shape[2], -1), scale, upcast=False)


def _upcast_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float | None
) -> torch.Tensor:
    """The builder crashes on its own attention layer between casts."""
    scores = (q.float() * (q.shape[3] ** -0.5 if scale is None else scale)) @ k.float().transpose(2, 3)
    if mask is not None:
        scores = scores + (torch.where(mask, 0.0, _LEFT_OUT) if mask.dtype == torch.bool else mask.float())
    return (scores.softmax(3) @ v.float()).to(q.dtype).transpose(1, 2).contiguous()


def _slice(tensor: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """Its converter gets a bound that counts from the end wrong, if another size varies too."""
    if not any(isinstance(bound, int) and bound < 0 for bound in (start, end)):
        return NotImplemented
    size = tensor.shape[dim]
    first = _position(start, size, 0)
    return aten.slice.Tensor(tensor, dim, first, max(first, _position(end, size, size)), step)


def _position(bound: Any, size: Any, default: Any) -> Any:
    """Each comparison of a size that varies becomes a guard."""
    return default if bound is None else max(bound + size, 0) if bound < 0 else min(bound, size)


def _slice_scatter(
    whole: torch.Tensor, part: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    """Its own converter would also turn some of these into updates of an input."""
    if step != 1:
        return NotImplemented
    size, length = whole.shape[dim], part.shape[dim]
    if length == 0:
        return whole.clone()
    first = _position(start, size, 0)
    pieces = whole.narrow(dim, 0, first), part.to(whole.dtype), whole.narrow(dim, first + length, size - first - length)
    return torch.cat([piece for piece in pieces if piece.shape[dim] != 0], dim)


def _split(tensor: torch.Tensor, lengths: Sequence[Any], dim: int = 0) -> Any:
    if isinstance(tensor.shape[dim], int):
        return NotImplemented
    starts = accumulate(lengths, initial=0)
    return [tensor.narrow(dim, start, length) for start, length in zip(starts, lengths, strict=False)]


def _roll(tensor: torch.Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if not dims or not all(0 < abs(shift) < tensor.shape[dim] for shift, dim in zip(shifts, dims, strict=True)):
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        size = tensor.shape[dim]
        cut = size - shift if shift > 0 else -shift
        tensor = torch.cat([tensor.narrow(dim, cut, size - cut), tensor.narrow(dim, 0, cut)], dim)
    return tensor


def _unfold(tensor: torch.Tensor, dim: int, size: int, step: int) -> Any:
    """Into windows that do not overlap."""
    if size != step:
        return NotImplemented
    dim %= tensor.ndim
    count = tensor.shape[dim] // size
    windows = tensor.narrow(dim, 0, count * size).reshape(*tensor.shape[:dim], count, size, *tensor.shape[dim + 1 :])
    return windows.movedim(dim + 1, -1)


def _nearest_exact(tensor: torch.Tensor, sizes: Sequence[int] | None, factors: Sequence[float] | None) -> Any:
    """At a whole factor, both kinds of nearest neighbour repeat each pixel."""
    if not factors or any(factor % 1 for factor in factors):
        return NotImplemented
    return aten.upsample_nearest2d.vec(tensor, sizes, factors)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    attention: _attention,
    aten.slice.Tensor: _slice,
    aten.slice_scatter.default: _slice_scatter,
    aten.split_with_sizes.default: _split,
    aten.roll.default: _roll,
    aten.unfold.default: _unfold,
    aten._upsample_nearest_exact2d.vec: _nearest_exact,
}
