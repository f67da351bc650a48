"""Attention as one op, which a backend lowers as it likes and which otherwise runs the kernel the user chose."""

import functools
import json
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch

from ...contract.values import decode
from .opaque_call import CALL_BLOCK

SCHEMA = "(Tensor q, Tensor k, Tensor v, Tensor? mask, float? scale, bool upcast) -> Tensor"
"""q, k and v are [batch, heads, tokens, width] with any strides; the result is a contiguous
[batch, tokens, heads, width]. `mask` is whatever ComfyUI's attention functions take."""

OPAQUE_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, int heads, Tensor? mask, float? scale, bool upcast, bool skip_reshape, "
    "bool skip_output_reshape, bool low_precision, bool with_options, Tensor[] tensors, str further) -> Tensor"
)
"""A second op, which no backend may lower: it calls ComfyUI's attention just as the block did, overrides included.

`further` is JSON with the other keyword arguments: the spec of those that are values, which may refer to `tensors`,
and by name the paths of those that are parts of the block, such as a layer's own choice of a kernel.
"""

CALL_OPTIONS: ContextVar[dict[str, Any] | None] = ContextVar("transformer_options", default=None)
"""The `transformer_options` of the region call under way."""


def run_chosen_kernel(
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


def result_like(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object) -> torch.Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


_read_further = functools.lru_cache(maxsize=1024)(json.loads)


def call_as_the_block_did(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    heads: int,
    mask: torch.Tensor | None,
    scale: float | None,
    upcast: bool,
    skip_reshape: bool,
    skip_output_reshape: bool,
    low_precision: bool,
    with_options: bool,
    tensors: Sequence[torch.Tensor],
    further: str,
) -> torch.Tensor:
    from comfy.ldm.modules.attention import optimized_attention

    keywords = {
        "mask": mask,
        "scale": scale,
        "attn_precision": torch.float32 if upcast else None,
        "skip_reshape": skip_reshape or None,
        "skip_output_reshape": skip_output_reshape or None,
        "low_precision_attention": None if low_precision else False,
        "transformer_options": CALL_OPTIONS.get() if with_options else None,
    }
    given = {name: value for name, value in keywords.items() if value is not None}
    values, paths = _read_further(further)
    given.update(decode(values, tensors))
    if (block := CALL_BLOCK.get()) is not None:
        given.update({name: block.part(path) for name, path in paths.items()})
    result = optimized_attention(q, k, v, heads, **given)
    # The compiler reads the result as raw memory of the promised layout, and may write to it.
    return opaque_result_like(q, k, v, heads, mask, scale, upcast, skip_reshape, skip_output_reshape).copy_(result)


def opaque_result_like(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, heads: int, *rest: Any) -> torch.Tensor:
    skip_reshape, skip_output_reshape = rest[3:5]
    batch, tokens, width = q.shape[0], q.shape[-2], q.shape[-1] if skip_reshape else q.shape[-1] // heads
    value_width = v.shape[-1] if skip_reshape else width
    if skip_output_reshape:
        return q.new_empty((batch, heads, tokens, value_width))
    # ComfyUI merges the heads at the queries' width, whatever that of the values.
    return q.new_empty((batch, tokens * value_width // width, heads * width))


# The pack can be imported twice in one process, under ComfyUI's name for it and under its own.
if not hasattr(torch.ops.kiln, "attention"):
    torch.library.define("kiln::attention", SCHEMA)
    torch.library.impl("kiln::attention", "CompositeExplicitAutograd", run_chosen_kernel)
    torch.library.register_fake("kiln::attention", result_like)
    torch.library.define("kiln::opaque_attention", OPAQUE_SCHEMA)
    torch.library.impl("kiln::opaque_attention", "CompositeExplicitAutograd", call_as_the_block_did)
    torch.library.register_fake("kiln::opaque_attention", opaque_result_like)

attention = torch.ops.kiln.attention.default
opaque_attention = torch.ops.kiln.opaque_attention.default
