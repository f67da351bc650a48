"""Linear layers whose packed weights go into the artifact as they are: ComfyUI's quantised formats, and GGUF's."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from ...backends.ops import gguf_blocks
from ...contract import Uncompilable, packing
from ...contract.packing import Packing
from ...contract.values import dtype_name
from .. import host
from .capture import capture_weights, computes_as_plain
from .layout import Layout, layout_of

_GGUF_METHODS = ("forward", "forward_comfy_cast_weights", "forward_ggml_cast_weights", "cast_bias_weight", "get_weight")
_EXAMINED_ROWS = 8

_unpacks_as_kiln_does: dict[tuple[object, ...], bool] = {}


class PackedLayer(ABC):
    merges_patches = False
    """Whether a LoRA would leave its weight packed."""

    def __init__(self, layer: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.layer, self._dtype, self._device = layer, dtype, device
        self.packing = self._packing_now()

    def holds(self) -> bool:
        return self._packing_now() == self.packing

    def description(self) -> dict[str, Any]:
        return {
            "packed": list(self.packing or ()),
            "features": [self.layer.in_features, self.layer.out_features],
            "dtype": dtype_name(self._dtype),
            "parts": list(self._stored()),
        }

    def layouts(self) -> list[Layout]:
        return [
            (part.shape, self._dtype) if name == "bias" else layout_of(part) for name, part in self._stored().items()
        ]

    def take(self, after_use: list[Callable[[], None]]) -> list[torch.Tensor]:
        return self._with_cast_bias(self._stored())

    def _with_cast_bias(self, parts: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        return [part.to(self._dtype) if name == "bias" else part for name, part in parts.items()]

    @abstractmethod
    def _packing_now(self) -> Packing | None:
        """None while a patch or a setting makes it multiply in another way."""

    @abstractmethod
    def _stored(self) -> dict[str, torch.Tensor]: ...


class _ComfyLayer(PackedLayer):
    def __init__(self, layer: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(layer, dtype, device)
        is_requantised = self.packing is not None and self.packing.rounds_input
        self.merges_patches = is_requantised if host.is_paged(layer) else layer.weight.device == device

    def take(self, after_use: list[Callable[[], None]]) -> list[torch.Tensor]:
        layer = self.layer
        if layer.weight.device == self._device and not host.is_paged(layer):
            return super().take(after_use)
        assert self.packing is not None
        weight, bias, give_back = host.borrow_packed(layer, self.packing, self._dtype, self._device)
        if give_back is not None:
            after_use.append(give_back)
        return self._with_cast_bias(host.packed_parts(layer, self.packing, weight, bias))

    def _packing_now(self) -> Packing | None:
        return host.packing_of(self.layer, self.layer.weight, self._dtype)

    def _stored(self) -> dict[str, torch.Tensor]:
        assert self.packing is not None
        return host.packed_parts(self.layer, self.packing, self.layer.weight, self.layer.bias)


class _GgufLayer(PackedLayer):
    """As ComfyUI-GGUF makes them. It notes a LoRA on the tensor, and applies it after unpacking."""

    def _packing_now(self) -> Packing | None:
        layer = self.layer
        tensors = [tensor for tensor in (layer.weight, layer.bias) if tensor is not None]
        if any(getattr(tensor, "patches", None) for tensor in tensors) or getattr(layer, "dequant_dtype", None):
            return None
        name = _gguf_format(layer.weight)
        is_plain_bias = all(_gguf_format(bias) in ("", "F32", "F16") for bias in tensors[1:])
        if name not in gguf_blocks.BLOCKS or not is_plain_bias or layer.in_features % gguf_blocks.BLOCKS[name][0]:
            return None
        return Packing(packing.UNPACKED, name) if self._unpacks_as_kiln_does(name) else None

    def _stored(self) -> dict[str, torch.Tensor]:
        layer = self.layer
        rows = layer.weight.as_subclass(torch.Tensor).view(torch.uint8).reshape(layer.out_features, -1)
        return (
            {"weight": rows} if layer.bias is None else {"weight": rows, "bias": layer.bias.as_subclass(torch.Tensor)}
        )

    def _unpacks_as_kiln_does(self, name: str) -> bool:
        """Tried on one layer for each format and version of the pack's code, since a trial unpacks a whole weight."""
        cls = type(self.layer)
        key = name, self._dtype, *(getattr(cls, method, None) for method in _GGUF_METHODS)
        if key not in _unpacks_as_kiln_does:
            try:
                theirs = capture_weights(self.layer, "Linear", self._dtype, self._device)[0][:_EXAMINED_ROWS]
                own = gguf_blocks.unpack(self._stored()["weight"][:_EXAMINED_ROWS], name).to(theirs)
                _unpacks_as_kiln_does[key] = torch.equal(own, theirs)
            except (Uncompilable, RuntimeError):
                _unpacks_as_kiln_does[key] = False
        return _unpacks_as_kiln_does[key]


def _gguf_format(tensor: object) -> str:
    return str(getattr(getattr(tensor, "tensor_type", None), "name", ""))


def packed_layer(layer: Any, dtype: torch.dtype, device: torch.device) -> PackedLayer | None:
    """None for a layer that is in no format which Kiln knows. Its `packing` may be None too."""
    if host.is_quantised_layer(layer):
        return _ComfyLayer(layer, dtype, device)
    weight = getattr(layer, "weight", None)
    if _gguf_format(weight) in gguf_blocks.BLOCKS and computes_as_plain(type(weight)):
        return _GgufLayer(layer, dtype, device)
    return None


def is_patched(layer: Any) -> bool:
    """At each call, which most quantised layers can do only to the unpacked weight."""
    notes = (getattr(getattr(layer, name), "patches", None) for name in ("weight", "bias"))
    functions = (getattr(layer, name, None) for name in ("weight_function", "bias_function", "weight_lowvram_function"))
    return any(notes) or any(functions)
