"""Lets cuDNN write a convolution's result to planned memory. `torch.convolution` always allocates it."""

import math
from typing import Any

import torch
from torch.backends import cudnn

from ..pool import dense_strides
from .steps import Buffer, Call, Layout, Operand, Step, buffers_of
from .trace import Trace

_PLAIN = {"dilation": (1, 1), "transposed": False, "output_padding": (0, 0), "groups": 1, "bias": None}
_HALVES = (torch.float16, torch.bfloat16)
"""In fp32 the call would have to know torch's settings for TF32, whose names differ between releases."""


def uses_cudnn(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and not torch.version.hip and cudnn.is_available() and bool(cudnn.enabled)


def convolve_into(out: torch.Tensor, image: torch.Tensor, filters: torch.Tensor, padding: Any, stride: Any) -> None:
    is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    torch.cudnn_convolution(
        image, filters, padding, stride, (1, 1), 1, cudnn.benchmark, is_deterministic, True, out=out
    )


def plan_convolutions(trace: Trace) -> None:
    """Changes `trace` in place. It takes only those that torch gives to cuDNN whatever its release and the card."""
    steps: list[Step] = []
    planned: set[Buffer] = set()
    for step in trace.steps:
        if isinstance(step, Call) and step.result and _is_plain_convolution(step):
            step.result.allocator = trace.allocator
            planned.add(step.result)
            arguments = Operand(step.result), *step.arguments, step.keywords["padding"], step.keywords["stride"]
            steps.append(Call("convolve_into", arguments))
        elif not (isinstance(step, Call) and step.function.startswith("assert_") and planned & {*buffers_of(step)}):
            steps.append(step)
    trace.steps = steps


def _is_plain_convolution(call: Call) -> bool:
    options = {name: value for name, value in call.keywords.items() if name not in ("stride", "padding")}
    if call.function != "extern_kernels.convolution" or options != _PLAIN or call.result is None:
        return False
    operands = [operand.layout or operand.buffer.layout for operand in call.arguments]
    return all(map(_is_small_half_image, [*operands, call.result.layout])) and _is_dense(call.result.layout)


def _is_small_half_image(layout: Layout | None) -> bool:
    return (
        layout is not None and layout.dtype in _HALVES and len(layout.size) == 4 and 0 < math.prod(layout.size) < 2**31
    )


def _is_dense(layout: Layout | None) -> bool:
    """With channels first or last, since cuDNN is told only which."""
    assert layout is not None
    _, channels, height, width = layout.size
    channels_last = (height * width * channels, 1, width * channels, channels)
    return layout.stride in (dense_strides(layout.size), channels_last)
