"""The ops that stand for Kiln's kernels in a graph. They have no implementation: the wrapper calls `Kernels`."""

from collections.abc import Callable, Sequence

import torch

from .calls import NAMESPACE, convolved_size


def _define(name: str, schema: str, fake: Callable[..., torch.Tensor], layout: torch.Tag) -> torch._ops.OpOverload:
    # The pack can be imported twice in one process, under ComfyUI's name for it and under its own.
    if not hasattr(getattr(torch.ops, NAMESPACE), name):
        torch.library.define(f"{NAMESPACE}::{name}", schema, tags=(layout,))
        torch.library.register_fake(f"{NAMESPACE}::{name}", fake)
    op: torch._ops.OpOverload = getattr(getattr(torch.ops, NAMESPACE), name).default
    return op


def _linear_result(rows: torch.Tensor, weight: torch.Tensor, *_: object) -> torch.Tensor:
    return rows.new_empty((*rows.shape[:-1], weight.shape[0]))


def _convolution_result(
    image: torch.Tensor, weight: torch.Tensor, _: object, stride: Sequence[int], padding: Sequence[int]
) -> torch.Tensor:
    return image.new_empty(convolved_size(image, weight, stride, padding))


def _attention_result(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object) -> torch.Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


def _define_linear(name: str, rest: str) -> torch._ops.OpOverload:
    schema = f"(Tensor rows, Tensor weight, {rest}) -> Tensor"
    return _define(name, schema, _linear_result, torch.Tag.needs_contiguous_strides)


linear = _define_linear("linear", "Tensor? bias")
packed_linear = _define_linear("packed_linear", "Tensor? scale, Tensor? bias, str packing")
int8_linear = _define_linear("int8_linear", "Tensor scales, Tensor? bias, int group")
convolution = _define(
    "convolution",
    "(Tensor image, Tensor weight, Tensor? bias, int[] stride, int[] padding) -> Tensor",
    _convolution_result,
    torch.Tag.needs_contiguous_strides,
)
attention = _define(
    "attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, float? scale, bool upcast) -> Tensor",
    _attention_result,
    torch.Tag.needs_exact_strides,
)

ALL = (linear, packed_linear, int8_linear, convolution, attention)
