"""A linear layer in a format that only comfy_kitchen multiplies. Its tensors are arguments, so it can be recorded."""

import functools
import importlib
import json
from collections.abc import Sequence
from typing import Any

import torch

from ...contract.values import decode, frozen


@functools.lru_cache(maxsize=1024)
def _read(description: str) -> tuple[Any, Any, str, Any, bool]:
    formats = importlib.import_module("comfy.quant_ops")
    layout, fields, rounds_input = json.loads(description)
    return formats.QuantizedTensor, formats.get_layout_class(layout).Params, layout, frozen(fields), rounds_input


def multiply(
    input: torch.Tensor,
    parts: Sequence[torch.Tensor],
    input_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    description: str,
    out_features: int,
) -> torch.Tensor:
    """`description` has the layout's name, the spec of its parameters in `parts`, and whether to round the input."""
    quantised, parameters, layout, fields, rounds_input = _read(description)
    weight = quantised(parts[0], layout, parameters(**decode(fields, parts)))
    rows = input.reshape(-1, input.shape[-1])
    if rounds_input:
        rows = quantised.from_float(rows, layout, scale=input_scale)
    result = torch.nn.functional.linear(rows, weight, None if bias is None else bias.to(input.dtype))
    # The compiler reads the result as raw memory of the promised layout.
    return result.reshape(*input.shape[:-1], out_features).contiguous()


def _result_like(input: torch.Tensor, *rest: Any) -> torch.Tensor:
    return input.new_empty((*input.shape[:-1], rest[-1]))


# The pack can be imported twice in one process, under ComfyUI's name for it and under its own.
if not hasattr(torch.ops.kiln, "kitchen_linear"):
    torch.library.define(
        "kiln::kitchen_linear",
        "(Tensor input, Tensor[] parts, Tensor? input_scale, Tensor? bias, str description, int features) -> Tensor",
        tags=(torch.Tag.needs_contiguous_strides,),
    )
    torch.library.impl("kiln::kitchen_linear", "CompositeExplicitAutograd", multiply)
    torch.library.register_fake("kiln::kitchen_linear", _result_like)

kitchen_linear = torch.ops.kiln.kitchen_linear.default
