"""Counts the FLOPs of the matrix products, convolutions and attention that are asked of torch."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def _einsum(result: Any, equation: str, *operands: Any) -> int:
    tensors = operands[0] if isinstance(operands[0], (list, tuple)) else operands
    terms, _, kept = equation.replace(" ", "").partition("->")
    summed = {}
    for term, tensor in zip(terms.split(","), tensors, strict=True):
        first, _, last = term.partition("...")
        sizes = {
            **dict(zip(first, tensor.shape, strict=False)),
            **dict(zip(last[::-1], tensor.shape[::-1], strict=False)),
        }
        summed.update({letter: size for letter, size in sizes.items() if letter not in kept})
    return int(result.numel() * math.prod(summed.values())) if summed and len(tensors) > 1 else 0


_FORMULAS: dict[str, Callable[..., int]] = {
    "linear matmul __matmul__ mm bmm _int_mm _scaled_mm": lambda result, x, *_: result.numel() * x.shape[-1],
    "addmm baddbmm": lambda result, _, x, *__: result.numel() * x.shape[-1],
    "conv1d conv2d conv3d cudnn_convolution": lambda result, _, w, *__: result.numel() * math.prod(w.shape[1:]),
    "conv_transpose1d conv_transpose2d conv_transpose3d": lambda _, x, w, *__: x.numel() * math.prod(w.shape[1:]),
    "scaled_dot_product_attention": lambda result, q, k, *_: (q.numel() + result.numel()) * k.shape[-2],
    "einsum": _einsum,
}
_MULTIPLICATIONS = {name: formula for names, formula in _FORMULAS.items() for name in names.split()}
"""By the name of torch's function: from its result and arguments to the multiplications that it took."""


class FlopCounter(TorchFunctionMode):
    """Unlike torch's own it hooks no module, and sees a quantised layer's product as one."""

    total = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not torch.compiler.is_compiling() and (formula := _MULTIPLICATIONS.get(getattr(func, "__name__", ""))):
            # A call in a form that the formula does not expect goes uncounted. It must not end the prompt.
            with contextlib.suppress(AttributeError, IndexError, TypeError, ValueError):
                self.total += 2 * formula(result, *args, *kwargs.values())
        return result
