"""What a trace sees in place of ComfyUI's attention function."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from ..backends.ops.attention import attention, opaque_attention, opaque_result_like
from ..contract import Uncompilable
from ..contract.values import encode
from .code_watch import unobserved

_LAYERS_CHOICE = "preferred_attention"


class AttentionStandIn:
    """Exact attention becomes `kiln::attention`. Any other call becomes `kiln::opaque_attention`, which repeats it."""

    def __init__(self, chosen: Callable[..., torch.Tensor], *, is_opaque: bool, paths: Mapping[int, str]) -> None:
        """With `is_opaque` every call is repeated. `paths` lead to the block's modules and attributes, by their ids."""
        self._chosen, self._is_opaque, self._paths = chosen, is_opaque, paths

    def __call__(
        self,
        q: Any,
        k: Any,
        v: Any,
        heads: int,
        mask: torch.Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        transformer_options: dict[str, Any] | None = None,
        **extra: Any,
    ) -> Any:
        if not isinstance(q, torch.Tensor):
            q, k, v = q.take(), k.take(), v.take()
        if getattr(extra.get(_LAYERS_CHOICE), "function", None) is None:
            extra.pop(_LAYERS_CHOICE, None)
        parts = {name: self._paths[id(value)] for name, value in extra.items() if id(value) in self._paths}
        values = {name: value for name, value in extra.items() if name not in parts}
        upcast, layout = attn_precision == torch.float32, (skip_reshape, skip_output_reshape)

        if not torch.compiler.is_exporting():
            # Only its shape is read after a real call, and a block's largest tensors must not be doubled for that.
            promised = opaque_result_like(q if is_fake(q) else q.to("meta"), k, v, heads, mask, None, upcast, *layout)
            if is_fake(q):
                # The kernel needs a card. The trial makes this check in its place.
                return promised
            with unobserved():
                result = self._chosen(q, k, v, heads, mask, attn_precision, *layout, **values)
            if getattr(result, "shape", None) != promised.shape:
                raise Uncompilable("its attention gives a result of a shape that Kiln does not expect")
            return result

        scale, low_precision = values.pop("scale", None), values.pop("low_precision_attention", True)
        is_grouped = values.get("enable_gqa", False)
        is_known = not parts and values.keys() <= {"enable_gqa"}
        if is_known and not self._is_opaque and (split := _split_heads(q, k, v, heads, skip_reshape, is_grouped)):
            result = attention(*split, mask, scale, upcast)
            return result.transpose(1, 2) if skip_output_reshape else result.flatten(2)
        tensors: list[torch.Tensor] = []
        further = json.dumps([encode(values, tensors), parts])
        switches = low_precision, transformer_options is not None
        return opaque_attention(q, k, v, heads, mask, scale, upcast, *layout, *switches, tensors, further)


def _split_heads(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, heads: int, is_split: bool, is_grouped: bool
) -> tuple[torch.Tensor, ...] | None:
    """Each as [batch, heads, tokens, width]. None for sizes that ComfyUI's kernels do not all read in the same way."""
    batch = q.shape[0]
    if not is_split:
        width = q.shape[-1] // heads
        key_heads = k.shape[-1] // width if is_grouped else heads
        # As in ComfyUI, the queries decide the batch. HyperTile counts on that to deal out the keys among its tiles.
        q, k, v = (
            _as_heads(tensor, batch, count, width) for tensor, count in ((q, heads), (k, key_heads), (v, key_heads))
        )
    if is_grouped and k.shape[1] != heads:
        k, v = (tensor.repeat_interleave(heads // tensor.shape[1], dim=1) for tensor in (k, v))
    expected = (batch, heads, q.shape[3])
    is_even = all(tensor.ndim == 4 and (*tensor.shape[:2], tensor.shape[3]) == expected for tensor in (q, k, v))
    return (q, k, v) if is_even else None


def _as_heads(tensor: torch.Tensor, batch: int, heads: int, width: int) -> torch.Tensor:
    return tensor.reshape(batch, -1, heads, width).transpose(1, 2)
