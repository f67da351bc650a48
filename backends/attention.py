"""Attention as one op, which a backend lowers as it likes and which otherwise runs the kernel the user chose."""

import torch

SCHEMA = "(Tensor q, Tensor k, Tensor v, Tensor? mask, float? scale, bool upcast) -> Tensor"
"""q, k and v are [batch, heads, tokens, width] with any strides; the result is contiguous [batch, tokens, heads, width].
`mask` is whatever ComfyUI's attention functions take."""


def _run_chosen_kernel(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float | None, upcast: bool
) -> torch.Tensor:
    from comfy.ldm.modules.attention import optimized_attention

    batch, heads, tokens, _ = q.shape
    merged: torch.Tensor = optimized_attention(
        q,
        k,
        v,
        heads,
        mask=mask,
        attn_precision=torch.float32 if upcast else None,
        skip_reshape=True,
        **({} if scale is None else {"scale": scale}),
    )
    return merged.to(q.dtype).reshape(batch, tokens, heads, v.shape[3]).contiguous()


def broadcastable_mask(mask: torch.Tensor) -> torch.Tensor:
    """ComfyUI's masks lack the batch or the head dimension. This gives [batch or 1, heads or 1, tokens or 1, keys]."""
    if mask.ndim == 2:
        mask = mask.unsqueeze(0)
    return mask.unsqueeze(1) if mask.ndim == 3 else mask


def as_sdpa(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float | None, upcast: bool
) -> torch.Tensor:
    """The op in terms of torch's own attention, for a compiler that cannot call back into Python."""
    dtype = q.dtype
    if upcast:
        q, k, v = q.float(), k.float(), v.float()
    if mask is not None:
        mask = broadcastable_mask(mask if mask.dtype == torch.bool else mask.to(q.dtype))
    result = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)
    return result.to(dtype).transpose(1, 2).contiguous()


def _result_like(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object) -> torch.Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


# The pack can be imported twice in one process, under ComfyUI's name for it and under its own.
if not hasattr(torch.ops.kiln, "attention"):
    torch.library.define("kiln::attention", SCHEMA)
    torch.library.impl("kiln::attention", "CompositeExplicitAutograd", _run_chosen_kernel)
    torch.library.register_fake("kiln::attention", _result_like)

attention = torch.ops.kiln.attention.default
