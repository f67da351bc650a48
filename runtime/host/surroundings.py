"""What other code has changed about torch itself. Eager follows such changes, and compiled code does not."""

import functools
import sys
import types
from collections.abc import Mapping
from typing import Any

import comfy.ops
import torch

from ...contract.code import is_stock
from .torch_private import active_modes

Surroundings = Mapping[str, object]
"""Each foreign function or mode, by words for it such as "Tensor.add by some_pack"."""

_NAMESPACES: dict[str, Mapping[str, Any]] = {
    "torch": vars(torch),
    "torch.nn.functional": vars(torch.nn.functional),
    "Tensor": vars(torch.Tensor),
    "comfy.ops": vars(comfy.ops),
}
_COMPUTE_NOTHING = {"torch.load", "torch.save", "torch.compile"}
"""Many packs wrap these, and no block's result can depend on them."""
_OWN_PACKAGE = __name__.rsplit(".", 2)[0]
_seen: dict[str, tuple[dict[str, Any], dict[str, object]]] = {}


def surroundings() -> Surroundings:
    found: dict[str, object] = {}
    for owner, names in _NAMESPACES.items():
        if owner not in _seen or not _is_same(_seen[owner][0], names):
            foreign = {
                f"{owner}.{name} by {by}": value
                for name, value in names.items()
                if (by := _author(value)) and f"{owner}.{name}" not in _COMPUTE_NOTHING
            }
            _seen[owner] = dict(names), foreign
        found.update(_seen[owner][1])
    for mode in active_modes():
        if not type(mode).__module__.startswith(_OWN_PACKAGE):
            found[f"every function by the mode {type(mode).__name__}"] = type(mode)
    return found


def _is_same(before: dict[str, Any], now: Mapping[str, Any]) -> bool:
    try:
        return before == now
    except (RuntimeError, ValueError):  # A name now means an array.
        return False


def _author(value: Any) -> str | None:
    """The last part of the name of the module that defines a foreign function. None for anything else."""
    while isinstance(value, (functools.partial, functools.partialmethod)):
        value = value.func
    value = getattr(value, "__func__", value) if isinstance(value, types.MethodType) else value
    if not isinstance(value, types.FunctionType) or is_stock(value):
        return None
    module = str(value.__globals__.get("__name__"))
    # torch imports helpers, and decorates its functions with them.
    is_helper = module == "typing_extensions" or module.partition(".")[0] in sys.stdlib_module_names
    return None if is_helper else module.replace("\\", "/").rpartition("/")[2]
