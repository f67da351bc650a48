"""Tells whether other code takes part in a step. It may keep state, so such a step must not be run twice."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from ...contract.code import is_stock
from ...contract.messages import PATCH_TABLES
from .. import host
from ..blocks.block import is_own_method
from ..blocks.swap import unswapped


def is_in_options(options: Mapping[str, Any]) -> bool:
    return host.OVERRIDE in options or any(any((options.get(name) or {}).values()) for name in PATCH_TABLES)


def is_on_modules(modules: Iterable[nn.Module]) -> bool:
    """On these very modules. What is within a region shows when its call is planned."""
    return any(map(_is_on_module, modules))


def _is_on_module(module: nn.Module) -> bool:
    cls = type(module)
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    methods = [method for name, method in vars(cls).items() if "forward" in name and callable(method)]
    replaced = [
        (name, unswapped(value)) for name, value in vars(module).items() if callable(value) and hasattr(cls, name)
    ]
    is_foreign_class = bool(module._modules) and not all(map(_is_harmless, methods))
    return is_foreign_class or any(not (is_own_method(module, *pair) or is_stock(pair[1])) for pair in replaced)


def _is_harmless(method: Any) -> bool:
    """Kiln's own wrapper around a ControlNet's forward is."""
    return is_stock(getattr(method, "kiln_inner", method))
