"""Torch's own attention, where a block calls it directly and the trace has no card.

Torch asks the card which fused kernel suits a call. With none to ask it takes the unfused one without a word, whose
memory grows with the square of the tokens.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_aten = torch.ops.aten
_WIDEST_FOR_FLASH = 256
"""And for cuDNN."""
_ALIGNMENT = 8


class EfficientAttention(TorchFunctionMode):
    """Names the memory-efficient kernel where every card would choose it, as for a VAE's single wide head."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention and _has_one_fused_kernel(args, kwargs):
            return _aten._scaled_dot_product_efficient_attention(*args, None, False, scale=kwargs.get("scale"))[0]
        return func(*args, **kwargs)


def _has_one_fused_kernel(tensors: Sequence[Any], keywords: dict[str, Any]) -> bool:
    is_plain = all(
        name == "scale" or value is None or value is False or _is_zero(value) for name, value in keywords.items()
    )
    if not is_plain or len(tensors) != 3:
        return False
    q = tensors[0]
    if q.dtype == torch.bfloat16 and torch.cuda.get_device_capability(q.device) < (8, 0):
        return False
    return (q.dtype == torch.float32 or q.shape[-1] > _WIDEST_FOR_FLASH) and all(
        each.ndim == 4 and each.shape[:2] == q.shape[:2] and each.stride(-1) == 1 and each.shape[-1] % _ALIGNMENT == 0
        for each in tensors
    )


def _is_zero(value: object) -> bool:
    return isinstance(value, float) and value == 0


def refuse_open_choice(program: torch.export.ExportedProgram) -> None:
    for module in program.graph_module.modules():
        if module.graph.find_nodes(op="call_function", target=_aten.scaled_dot_product_attention.default):
            raise NotImplementedError("it calls torch's own attention, whose kernel only the card can choose")
