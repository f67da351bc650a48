"""A quantised linear layer of the server's, as a trace sees it: its packed tensors are inputs of the artifact."""

import math
from types import SimpleNamespace
from typing import Any

import torch

from ..backends.ops.int8 import int8_linear
from ..backends.ops.kitchen_linear import kitchen_linear
from ..backends.ops.packed_linear import packed_linear
from ..contract import packing

_INT8_SPREAD = 73
"""The standard deviation of random bytes."""


class PackedLinear(torch.nn.Module):
    """A block may ask for its bias's type, but a trace that computes with it fails. The skeleton sets `weight`."""

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__()
        self._packing = packing.Packing(*description["packed"])
        self.in_features, self.out_features = description["features"]
        self.tensors: dict[str, Any] = dict.fromkeys(description["parts"])
        self.bias = SimpleNamespace(dtype=getattr(torch, description["dtype"])) if "bias" in self.tensors else None

    @property
    def rounds_input(self) -> bool:
        return self._packing.rounds_input

    def plausible(self, name: str, random: torch.Tensor) -> torch.Tensor:
        """Scales that keep the variance from layer to layer, as the other random weights do."""
        if name not in ("scale", "input_scale") or random.dtype != torch.float32:
            return random
        size = 1 / (_INT8_SPREAD * math.sqrt(self.in_features)) if self._packing.kind == packing.INT8 else 1.0
        return (random.abs() + 0.5) * size

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        kind, detail, _ = self._packing
        weight, scale, input_scale, bias = map(self.tensors.get, ("weight", "scale", "input_scale", "bias"))
        result: torch.Tensor
        if kind == packing.INT8:
            result = int8_linear(input, weight, scale, bias, int(detail))
        elif kind == packing.FP8:
            result = _in_fp8(input, self.tensors["weight"], self.tensors["scale"], input_scale, bias)
        elif kind == packing.KITCHEN:
            parts = [tensor for name, tensor in self.tensors.items() if name not in ("input_scale", "bias")]
            result = kitchen_linear(input, parts, input_scale, bias, detail, self.out_features)
        else:
            result = packed_linear(input, weight, scale, bias, detail)
        return result


def _in_fp8(
    input: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    input_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """In torch's own ops, so that rounding the input fuses with the kernel that makes it."""
    largest = torch.finfo(weight.dtype).max
    input_scale = torch.ones_like(scale) if input_scale is None else input_scale
    rows = input.reshape(-1, input.shape[-1]) * (1 / input_scale).to(input.dtype)
    rows = rows.clamp(-largest, largest).to(weight.dtype)
    result = torch._scaled_mm(rows, weight.t(), input_scale, scale, out_dtype=input.dtype)
    return (result if bias is None else result + bias.to(input.dtype)).reshape(*input.shape[:-1], weight.shape[0])
