"""A linear layer whose weight is stored in fewer bits, and multiplied in its input's precision."""

import torch

from . import gguf_blocks

FP8_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


def _from_fp8(weight: torch.Tensor, name: str) -> torch.Tensor:
    """Through the bits of a float16, since Triton has no e4m3 on cards before the RTX 40 series."""
    bits = weight.to(torch.int16) << 8
    return bits.view(torch.float16) if name == "e5m2" else ((bits >> 1) & ~0x4000).view(torch.float16) * 256


def as_aten(
    input: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor | None, bias: torch.Tensor | None, packing: str
) -> torch.Tensor:
    """`weight` has the bytes of each row. `packing` names an fp8 format, which has a scale, or one of GGUF's."""
    if scale is None:
        values = gguf_blocks.unpack(weight, packing).to(input.dtype)
    else:
        values = _from_fp8(weight, packing).to(input.dtype) * scale.to(input.dtype)
    return torch.nn.functional.linear(input, values, None if bias is None else bias.to(input.dtype))


# The pack can be imported twice in one process, under ComfyUI's name for it and under its own.
if not hasattr(torch.ops.kiln, "packed_linear"):
    torch.library.define(
        "kiln::packed_linear", "(Tensor input, Tensor weight, Tensor? scale, Tensor? bias, str packing) -> Tensor"
    )
    torch.library.impl("kiln::packed_linear", "CompositeImplicitAutograd", as_aten)

packed_linear = torch.ops.kiln.packed_linear.default
