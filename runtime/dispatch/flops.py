"""Counts the FLOPs of the matrix products, convolutions and attention that are asked of torch."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from .. import host


def _einsum(result: Any, equation: str, tensors: Any, *_: Any) -> int:
    terms, _arrow, kept = equation.replace(" ", "").partition("->")
    summed = {}
    for term, tensor in zip(terms.split(","), tensors, strict=True):
        first, _dots, last = term.partition("...")
        sizes = {
            **dict(zip(first, tensor.shape, strict=False)),
            **dict(zip(last[::-1], tensor.shape[::-1], strict=False)),
        }
        summed.update({letter: size for letter, size in sizes.items() if letter not in kept})
    return int(result.numel() * math.prod(summed.values())) if summed and len(tensors) > 1 else 0


_FORMULAS: dict[str, Callable[..., int]] = {
    "linear matmul mm bmm _int_mm _scaled_mm": lambda result, x, *_: result.numel() * x.shape[-1],
    "addmm baddbmm": lambda result, _, x, *__: result.numel() * x.shape[-1],
    "conv1d conv2d conv3d cudnn_convolution": lambda result, _, w, *__: result.numel() * math.prod(w.shape[1:]),
    "conv_transpose1d conv_transpose2d conv_transpose3d": lambda _, x, w, *__: x.numel() * math.prod(w.shape[1:]),
    "convolution": lambda result, x, w, *rest: (x if rest[4] else result).numel() * math.prod(w.shape[1:]),
    "scaled_dot_product_attention": lambda result, q, k, *_: (q.numel() + result.numel()) * k.shape[-2],
    "einsum": _einsum,
}
_MULTIPLICATIONS = {name: formula for names, formula in _FORMULAS.items() for name in names.split()}
"""By the name of torch's op: from its result and arguments to the multiplications that it took."""


class FlopCounter(host.Observer):
    """Unlike torch's own it hooks no module, and sees a quantised layer's product as one."""

    total = 0

    def observe(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if formula := _MULTIPLICATIONS.get(func.__name__.partition(".")[0]):
            # Another library's op may have the same name, and other arguments.
            with contextlib.suppress(AttributeError, IndexError, TypeError, ValueError):
                self.total += 2 * formula(result, *args)
