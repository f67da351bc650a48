"""The attention kernel that ComfyUI uses."""

import inspect
import sys
import types
from typing import Any

import comfy.ldm.modules.attention as comfy_attention
from torch import nn

from ...contract.code import globals_read, is_stock
from ...contract.objects import inner_code
from ..shield import shielded

OVERRIDE = "optimized_attention_override"
_EXACT_ATTENTION = {f"attention_{name}" for name in ("basic", "sub_quad", "split", "pytorch", "xformers", "flash")}
_KERNEL_MODULES = (comfy_attention.__name__, "comfy.ldm.modules.sub_quadratic_attention", "comfy.ops")
_REPLACED_OWNERS = ("torch", "torch.nn.functional", "F", "comfy.ops")


def attention_function() -> Any:
    return comfy_attention.optimized_attention


def int8_attention() -> Any:
    """An override that runs ComfyUI's 8-bit attention, or None if neither comfy_kitchen nor Sage has one here."""
    return _attend_in_int8 if _int8_kernel() is not None else None


def _int8_kernel() -> Any:
    registered = getattr(comfy_attention, "REGISTERED_ATTENTION_FUNCTIONS", {})
    return registered.get("comfy_kitchen_int8") or registered.get("sage")


def _attend_in_int8(usual: Any, /, *args: Any, **kwargs: Any) -> Any:
    return shielded(lambda _, *given, **named: _int8_kernel()(*given, **named), usual, *args, **kwargs)


def has_own_attention(module: nn.Module) -> bool:
    """Whether the checkpoint or a node has chosen a kernel for one of its layers, as newer ComfyUI lets them."""
    return any(vars(part).get("function") and "Attention" in type(part).__name__ for part in module.modules())


def attention_is_special(options: dict[str, Any] | None, has_bool_mask: bool) -> bool:
    """Whether the user's attention does more than exact attention does, as SageAttention and overrides may."""
    if options is not None and OVERRIDE in options:
        return True
    name = getattr(comfy_attention.optimized_attention, "__name__", "")
    # ComfyUI's other kernels each read a boolean mask in a way of their own.
    return name != "attention_pytorch" if has_bool_mask else name not in _EXACT_ATTENTION


def functions_behind_attention() -> list[tuple[str, str]]:
    """The module and dotted path of each function of torch or `comfy.ops` that the chosen kernel may call."""
    found = []
    functions = [inspect.unwrap(attention_function())]
    for function in functions:
        if not (isinstance(function, types.FunctionType) and is_stock(function)):
            continue
        module = sys.modules[function.__globals__["__name__"]]
        for code in (function.__code__, *inner_code(function)):
            for path, target in globals_read(code, module):
                if path.rpartition(".")[0] in _REPLACED_OWNERS and callable(target) and not isinstance(target, type):
                    found.append((module.__name__, path))
                if getattr(target, "__module__", None) in _KERNEL_MODULES and inspect.unwrap(target) not in functions:
                    functions.append(inspect.unwrap(target))
    return found
