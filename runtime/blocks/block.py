"""Describes a module without its weights."""

import inspect
import re
from typing import Any

import torch
from torch import nn

from ...contract import Uncompilable, digest
from ...contract.code import is_stock
from ...contract.values import OPAQUE, encode_or_opaque, reference
from .. import host
from .capture import layer_kind, may_multiply_its_own_way, weight_names
from .snapshot import Snapshot, is_setting
from .swap import unswapped
from .weights import Weights

_NUMBERING = re.compile(r"(layer|block)_(id|idx|index|num)")


def is_own_method(module: nn.Module, name: str, value: Any) -> bool:
    """ComfyUI undoes an object patch by storing the original bound method on the instance."""
    return getattr(value, "__self__", None) is module and value.__func__ is getattr(type(module), name, None)


def _is_unused_number(cls: type, name: str) -> bool:
    """A block's place in its list would keep equal blocks from sharing an artifact. A trace that needs it declines."""
    if not _NUMBERING.fullmatch(name):
        return False
    methods = inspect.getmembers(cls, inspect.isfunction)
    return not any(name in method.__code__.co_names for key, method in methods if key != "__init__")


class Block:
    def __init__(self, module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        """`dtype` and `device` are those of its inputs, by which some layers choose how they multiply."""
        self._root = module
        self._snapshot = Snapshot(module)
        self.weights = Weights(dtype, device)
        self.obstacle: str | None = None
        """Why it cannot be compiled as a whole."""
        try:
            self.skeleton = self._describe(module)
        except Uncompilable as reason:
            self.obstacle, self.skeleton = str(reason), {}
        self.digest = digest(self.skeleton)

    def resume(self) -> bool:
        """Whether it can serve another run. Class patches and the ways in which layers multiply need a new look."""
        return self.obstacle is None and self._snapshot.holds() and self.weights.resume()

    def is_current(self, dtype: torch.dtype, device: torch.device) -> bool:
        return dtype == self.weights.dtype and device == self.weights.device and self._snapshot.holds()

    def _describe(self, module: nn.Module) -> dict[str, Any]:
        self._require_untouched(module)
        cls = type(module)
        kind = layer_kind(module)
        try:
            name = reference(cls)
        except Uncompilable:
            if kind:
                return self._describe_as_plain_layer(module, kind)
            raise
        if kind and may_multiply_its_own_way(module, kind):
            return self._describe_as_plain_layer(module, kind)
        if not is_stock(cls.forward):
            raise Uncompilable(f"another pack replaced {cls.__name__}.forward")

        settings = {key: value for key, value in vars(module).items() if is_setting(key)}
        loose = {key: value for key, value in settings.items() if torch.is_tensor(value)}
        # Under dynamic VRAM a missing bias is a plain attribute, and otherwise an empty parameter.
        lacks_bias = bool(kind) and "bias" in settings and settings["bias"] is None
        if lacks_bias:
            del settings["bias"]
        tensors = []
        for table_name, entries in (("_parameters", module._parameters), ("_buffers", module._buffers), ("", loose)):
            for key, tensor in entries.items():
                tensors.append((table_name or "__dict__", key, tensor is not None))
                if tensor is not None:
                    self.weights.add(module, entries if table_name else vars(module), key)
        if lacks_bias:
            tensors.append(("_parameters", "bias", False))
        return {
            "class": name,
            "attributes": {
                key: OPAQUE if _is_unused_number(cls, key) else encode_or_opaque(value)
                for key, value in settings.items()
                if key not in loose and not is_own_method(module, key, value)
            },
            "tensors": tensors,
            "children": [
                (key, None if child is None else self._describe(child)) for key, child in module._modules.items()
            ],
        }

    def _describe_as_plain_layer(self, layer: nn.Module, kind: str) -> dict[str, Any]:
        present = weight_names(layer)
        try:
            self.weights.add_captured(layer, kind)
        except Uncompilable:
            if kind != "Linear" or layer is self._root:
                raise
            self.weights.opaque_layers.append(layer)
            return {"opaque": [layer.in_features, layer.out_features], "has": present}
        plain = host.plain_layer_class(kind)
        wanted = (*getattr(plain, "__constants__", ()), "training", "_reversed_padding_repeated_twice")
        return {
            "class": reference(plain),
            "attributes": {key: encode_or_opaque(vars(layer)[key]) for key in wanted if key in vars(layer)},
            "tensors": [("_parameters", key, key in present) for key in ("weight", "bias")],
            "children": [],
        }

    def _require_untouched(self, module: nn.Module) -> None:
        name = type(module).__name__
        if module is not self._root and (module._forward_hooks or module._forward_pre_hooks):
            raise Uncompilable(f"a hook is registered on its {name}")
        for key, value in vars(module).items():
            if key == "forward" and module is self._root:
                continue
            if callable(getattr(type(module), key, None)) and not is_own_method(module, key, unswapped(value)):
                raise Uncompilable(f"another pack replaced {key} on its {name}")
