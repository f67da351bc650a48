"""A linear layer in 8 bits, as one op: its weight is quantised already, and its input at each call.

Both sides may be rotated first, in groups of channels. That leaves their product as it is, and spreads an outlier
over its group. The rotation is that of ComfyUI's `convrot`, so one op serves such files and `precision=int8`.
"""

from collections.abc import Callable, Sequence

import torch

GROUPS = (256, 64, 16)

_LARGEST = 127
_FEWEST_CUDA_ROWS = 32
_PIECE = 1 << 22
"""Of a weight's elements, so that quantising it needs little memory."""

Quantised = tuple[torch.Tensor, torch.Tensor]
"""A matrix in int8, and a scale for each row."""


def group_for(width: int) -> int:
    """0 for no rotation."""
    return next((group for group in GROUPS if width % group == 0), 0)


def _rotated(matrix: torch.Tensor, group: int) -> torch.Tensor:
    """By a Kronecker power of the 4×4 Hadamard matrix that is -1 on its antidiagonal."""
    if not group:
        return matrix
    index = torch.arange(group, device=matrix.device, dtype=torch.int32)
    signs = torch.full((group, group), group**-0.5, device=matrix.device)
    for place in (4**digit for digit in range(group.bit_length() // 2)):
        digits = index // place % 4
        signs = torch.where(digits[:, None] + digits == 3, -signs, signs)
    return (matrix.reshape(-1, group) @ signs.to(matrix.dtype)).reshape(matrix.shape)


def quantise_rows(matrix: torch.Tensor, group: int = 0) -> Quantised:
    matrix = _rotated(matrix, group).float()
    scale = matrix.abs().amax(dim=1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny * _LARGEST) / _LARGEST
    return (matrix * scale.reciprocal()).round().to(torch.int8), scale.squeeze(1)


def quantise_weight(weight: torch.Tensor) -> Quantised:
    values, scales = torch.empty_like(weight, dtype=torch.int8), weight.new_empty(len(weight), dtype=torch.float32)
    step = max(1, _PIECE // weight.shape[1])
    for rows in (slice(first, first + step) for first in range(0, len(weight), step)):
        values[rows], scales[rows] = quantise_rows(weight[rows].float(), group_for(weight.shape[1]))
    return values, scales


def with_int8_copies(
    tensors: Sequence[torch.Tensor], positions: Sequence[int], copy_of: Callable[[int], Quantised] | None = None
) -> list[torch.Tensor]:
    """What a graph in `precision=int8` takes: these tensors in 8 bits, and their scales after all the others."""
    copies = {at: copy_of(at) if copy_of else quantise_weight(tensors[at]) for at in positions}
    replaced = (copies[at][0] if at in copies else tensor for at, tensor in enumerate(tensors))
    return [*replaced, *(scales for _, scales in copies.values())]


def as_aten(
    input: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, group: int
) -> torch.Tensor:
    """The op in terms of torch's own, for a compiler that has no kernel for it. `scales` may be one for all rows."""
    rows, row_scales = quantise_rows(input.reshape(-1, input.shape[-1]), group)
    count = rows.shape[0]
    if rows.is_cuda and count < _FEWEST_CUDA_ROWS:
        sums = torch._int_mm(torch.nn.functional.pad(rows, (0, 0, 0, _FEWEST_CUDA_ROWS)), weight.t())[:count]
    elif rows.is_cpu and type(rows) is torch.Tensor:
        # A worker's reference. On a processor without VNNI, torch's integer product takes thirty times as long.
        sums = rows.float() @ weight.float().t()
    else:
        sums = torch._int_mm(rows, weight.t())
    result = sums * row_scales[:, None] * scales.reshape(1, -1)
    return (result if bias is None else result + bias).to(input.dtype).reshape(*input.shape[:-1], weight.shape[0])


# The pack can be imported twice in one process, under ComfyUI's name for it and under its own.
if not hasattr(torch.ops.kiln, "int8_linear"):
    torch.library.define(
        "kiln::int8_linear", "(Tensor input, Tensor weight, Tensor scales, Tensor? bias, int group) -> Tensor"
    )
    torch.library.impl("kiln::int8_linear", "CompositeImplicitAutograd", as_aten)

int8_linear = torch.ops.kiln.int8_linear.default
