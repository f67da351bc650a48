"""ComfyUI's bypass LoRAs, which replace a layer's `forward` and leave its weights alone."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from ...contract.code import is_stock


def bypass_hooks(layer: torch.nn.Module, forward: Any) -> list[Any]:
    """The outermost first. Empty unless `forward` is nothing but such hooks around the layer's own method."""
    hook_class = getattr(sys.modules.get("comfy.weight_adapter.bypass"), "BypassForwardHook", None)
    hooks = []
    while type(hook := getattr(forward, "__self__", None)) is hook_class and is_stock(forward):
        hooks.append(hook)
        forward = getattr(hook, "original_forward", None)
    is_own = getattr(forward, "__self__", None) is layer and forward.__func__ is type(layer).forward
    return hooks if is_own else []


def only_add_to_result(hooks: list[Any]) -> bool:
    """Whether the layer gets its input unchanged. GLoRA, with a `bypass_forward` of its own, changes it."""
    return all(type(hook.adapter).bypass_forward.__module__ == "comfy.weight_adapter.base" for hook in hooks)


def as_addition(hooks: list[Any], forward: Callable[..., Any]) -> Callable[[torch.Tensor, torch.Tensor], Any]:
    """A function from the layer's input and its plain result to what `forward` would give."""
    innermost = hooks[-1]

    def add(input: torch.Tensor, result: torch.Tensor) -> Any:
        original, innermost.original_forward = innermost.original_forward, lambda _: result
        try:
            return forward(input)
        finally:
            innermost.original_forward = original

    return add
