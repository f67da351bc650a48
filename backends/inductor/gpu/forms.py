"""Other ways to write a norm, a convolution or attention, which move fewer bytes on a GPU.

Each is traced in place of the op that it stands for, and takes that op's arguments by name.
"""

from typing import Any

import torch
from torch._inductor.inductor_prims import force_stride_order
from torch.nn import functional

from ...ops.fastest_attention import attention_fastest


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    """Otherwise Inductor would compute it again for each element that reads it."""
    tensor = tensor.contiguous()
    stored: torch.Tensor = force_stride_order(tensor, tensor.stride())
    return stored


def _per_channel(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values.view(-1, like.shape[1], *[1] * (like.ndim - 2))


def group_norm(
    input: torch.Tensor, num_groups: int, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float, **_: Any
) -> torch.Tensor:
    """Takes each channel's moments first, which reads memory in order whether channels come first or last.

    They are moments about the mean, in fp32, so a mean far from zero costs no precision.
    """
    wide = input.float()
    variances, means = (
        each.unflatten(1, (num_groups, -1)) for each in torch.var_mean(wide.flatten(2), 2, correction=0)
    )
    mean = means.mean(2, keepdim=True)
    variance = (variances + (means - mean).square()).mean(2, keepdim=True)
    scale = torch.rsqrt(variance + eps).expand_as(means)
    scale = _stored(scale if weight is None else scale * weight.view(num_groups, -1))
    shift = _stored(-mean * scale if bias is None else bias.view(num_groups, -1) - mean * scale)
    return (wide * _per_channel(scale, input) + _per_channel(shift, input)).to(input.dtype)


def channels_last_convolution(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, **geometry: Any
) -> torch.Tensor:
    """Tensor cores take channels last. The kernels before and after transpose as they go, where cuDNN would copy."""
    image, filters = (tensor.contiguous(memory_format=torch.channels_last) for tensor in (input, weight))
    return functional.conv2d(image, filters, bias, **geometry)


def joined_channels(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    """Inductor writes the parts straight into the result, which a convolution should then find with channels last."""
    return torch.cat([tensor.movedim(dim, -1) for tensor in tensors], -1).movedim(-1, dim)


def pointwise_convolution(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, **_: Any
) -> torch.Tensor:
    """A 1×1 convolution as a linear layer over each pixel."""
    return functional.linear(input.movedim(1, -1).contiguous(), weight.flatten(1), bias).movedim(-1, 1)


def pointwise_convolution_of_input(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, **_: Any
) -> torch.Tensor:
    """The same for an image that is in memory already, with its channels first."""
    product = torch.bmm(weight.flatten(1).expand(input.shape[0], -1, -1), input.flatten(2))
    result: torch.Tensor = product.unflatten(2, input.shape[2:])
    return result if bias is None else result + _per_channel(bias, result)


def patch_convolution(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: list[int],
    padding: list[int],
    **_: Any,
) -> torch.Tensor:
    """One matrix product of the filters, as they are stored, with a copy of every patch of the image."""
    padded = functional.pad(input, (padding[-1], padding[-1], padding[0], padding[0]))
    rows = _positions(padded.shape[2], weight.shape[2], stride[0], input.device)
    columns = _positions(padded.shape[3], weight.shape[3], stride[-1], input.device)
    # [batch, channels, filter's row, filter's column, result's row, result's column]
    patches = torch.ops.aten._unsafe_index(padded, [None, None, rows[:, None, :, None], columns[:, None, :]])
    product = weight.flatten(1) @ _stored(patches.movedim(0, 3)).view(weight.shape[1:].numel(), -1)
    result: torch.Tensor = product.unflatten(1, (-1, rows.shape[1], columns.shape[1])).transpose(0, 1)
    return result if bias is None else result + _per_channel(bias, result)


def _positions(length: int, taps: int, stride: int, device: torch.device) -> torch.Tensor:
    """Along one axis, where each tap of the filter lies for each element of the result."""
    return torch.arange(taps, device=device)[:, None] + torch.arange(0, length - taps + 1, stride, device=device)


def fastest_attention(q: torch.Tensor, **others: Any) -> torch.Tensor:
    """Flash and cuDNN lay their result out as the queries are. With tokens before heads, it needs no further copy."""
    if q.is_contiguous():
        q = q.transpose(1, 2).contiguous().transpose(1, 2)
    result: torch.Tensor = attention_fastest(q, **others)
    return result
