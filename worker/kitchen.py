"""What a trace sees in place of comfy_kitchen's kernels."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from ..backends.ops.opaque_call import describe_call, opaque_call
from ..contract import Uncompilable
from ..contract.values import encode

# Quantised kernels are left out: their twins would not multiply in low precision.
_WITH_TWINS = re.compile(r"(apply_rope|rms_rope|adaln|rms_adaln)\w*")


def kitchen_stand_ins() -> dict[int, Callable[..., Any]]:
    """By a kernel's id: its twin in plain torch, which every compiler can fuse, or an op that calls it as it is."""
    if (kitchen := sys.modules.get("comfy_kitchen")) is None:
        return {}
    plain = vars(importlib.import_module("comfy_kitchen.backends.eager"))
    found = {}
    for name, kernel in vars(kitchen).items():
        if _WITH_TWINS.fullmatch(name) and name.removesuffix("_") in plain:
            found[id(kernel)] = _in_place(plain[name[:-1]]) if name.endswith("_") else plain[name]
        # Those that go through `torch.ops` are ops already.
        elif inspect.isfunction(kernel) and name in plain and "ops" not in kernel.__code__.co_names:
            found[id(kernel)] = _called_as_it_is(name, kernel)
    return found


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    """The library's own in-place twins look at addresses, which a trace has none of."""

    def overwrite(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            return args[0].copy_(result)
        return tuple(target.copy_(value) for target, value in zip(args, result, strict=False))

    return overwrite


def _called_as_it_is(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        tensors: list[torch.Tensor] = []
        spec = encode(dict(inspect.signature(kernel).bind(*args, **kwargs).arguments), tensors)
        if torch.compiler.is_exporting() or any(map(is_fake, tensors)):
            results = opaque_call(tensors, describe_call(name, spec))
            return results[0] if len(results) == 1 else tuple(results)
        result = kernel(*args, **kwargs)
        if _addresses([result] if isinstance(result, torch.Tensor) else result) & _addresses(tensors):
            raise Uncompilable(f"comfy_kitchen's {name} writes its result into one of its inputs")
        return result

    return stand_in


def _addresses(tensors: list[torch.Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
