"""Judges compiled output against eager output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

ROUNDING_LAYERS = "rounding layers"
"""In place of a precision. A layer that rounds its input to 8 bits magnifies a last-bit difference to that rounding."""

_TOLERANCE = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 6e-2}
_ASKED_TOLERANCE = {"fp16": 2e-2, "bf16": 6e-2, "int8": 0.15, ROUNDING_LAYERS: 0.15}
_TF32_TOLERANCE = 5e-3
_ROUNDINGS = {torch.float32: 16.0}
_PIECE_ON_CARD, _PIECE_ON_HOST = 1 << 23, 1 << 20
"""Each piece costs a wait for the card."""


@dataclass(frozen=True)
class Comparison:
    error: float
    """Relative L2 error of the worst output, measured against what the region added to its input."""
    acceptable: bool

    def __str__(self) -> str:
        if math.isfinite(self.error):
            return f"its output differs from eager by {self.error:.2g} (relative)"
        return "its output has NaN, infinite values or another shape where eager has none"


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """A VAE's activations are so large that temporary copies of whole ones would raise the server's peak."""
    return tuple(tensor.reshape(-1).split(_PIECE_ON_HOST if tensor.is_cpu else _PIECE_ON_CARD))


def all_finite(tensors: Sequence[torch.Tensor]) -> bool:
    return all(map(_is_finite, tensors))


def _is_finite(tensor: torch.Tensor) -> bool:
    """A mean is finite only if all its terms are, and takes no copy. One that overflows gets a closer look."""
    if tensor.is_floating_point() and math.isfinite(tensor.mean()):
        return True
    return all(torch.isfinite(piece).all() for piece in _pieces(tensor))


def _norm(tensor: torch.Tensor) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(piece.float())) for piece in _pieces(tensor)))


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    pairs = zip(_pieces(first), _pieces(second), strict=True)
    return math.hypot(*(_norm(one.float() - other.to(one.device).float()) for one, other in pairs))


def compare(
    actual: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    precision: str = "model",
) -> Comparison:
    """`expected` must be finite, and `inputs` as they were before the call."""
    if [(t.shape, t.dtype) for t in actual] != [(t.shape, t.dtype) for t in expected] or not all_finite(actual):
        return Comparison(math.inf, acceptable=False)
    worst, acceptable = 0.0, True
    for got, wanted in zip(actual, expected, strict=True):
        dtype = wanted.dtype
        size = _norm(wanted)
        # A residual block's output is mostly its input, which would hide a wrong block.
        change = min([size, *(_distance(wanted, given) for given in inputs if given.shape == wanted.shape)])
        difference = _distance(got, wanted)
        tolerance = max(_TOLERANCE.get(dtype, 0.0), _ASKED_TOLERANCE.get(precision, 0.0))
        if wanted.is_cuda:
            tolerance = max(tolerance, _TF32_TOLERANCE)
        rounding = torch.finfo(dtype).eps * _ROUNDINGS.get(dtype, 1.0) if dtype.is_floating_point else 0.0
        acceptable = acceptable and difference <= tolerance * change + rounding * size
        worst = max(worst, difference / (change or size or 1.0))
    return Comparison(worst, acceptable)
