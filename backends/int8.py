"""A linear layer in 8 bits, as one op. Both sides are quantised at each call, since weights are live inputs."""

import torch

_LARGEST = 127


def _quantised(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Symmetric, with one scale for each row."""
    matrix = matrix.float()
    scale = matrix.abs().amax(dim=1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny * _LARGEST) / _LARGEST
    return (matrix * scale.reciprocal()).round().to(torch.int8), scale


def as_aten(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """The op in terms of torch's own, for a compiler that has no kernel for it."""
    rows, row_scales = _quantised(input.reshape(-1, input.shape[-1]))
    columns, column_scales = _quantised(weight)
    result = torch._int_mm(rows, columns.t()) * row_scales * column_scales.t()
    return (result if bias is None else result + bias).to(input.dtype).reshape(*input.shape[:-1], weight.shape[0])


# The pack can be imported twice in one process, under ComfyUI's name for it and under its own.
if not hasattr(torch.ops.kiln, "int8_linear"):
    torch.library.define("kiln::int8_linear", "(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
    torch.library.impl("kiln::int8_linear", "CompositeImplicitAutograd", as_aten)

int8_linear = torch.ops.kiln.int8_linear.default
