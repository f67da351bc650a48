"""The attention kernel that ComfyUI uses."""

from typing import Any

import comfy.ldm.modules.attention as comfy_attention

OVERRIDE = "optimized_attention_override"
_EXACT_ATTENTION = {f"attention_{name}" for name in ("basic", "sub_quad", "split", "pytorch", "xformers", "flash")}


def attention_function() -> Any:
    return comfy_attention.optimized_attention


def attention_is_special(options: dict[str, Any] | None, has_bool_mask: bool) -> bool:
    """Whether the user's attention does more than exact attention does, as SageAttention and overrides may."""
    if options is not None and OVERRIDE in options:
        return True
    name = getattr(comfy_attention.optimized_attention, "__name__", "")
    # ComfyUI's other kernels each read a boolean mask in a way of their own.
    return name != "attention_pytorch" if has_bool_mask else name not in _EXACT_ATTENTION
