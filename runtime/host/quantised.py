"""ComfyUI's quantised linear layers: which arithmetic each has chosen, and its weight as plain tensors."""

import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any

import torch

from ...backends.ops.int8 import GROUPS
from ...backends.ops.packed_linear import FP8_FORMATS
from ...contract import Uncompilable, packing
from ...contract.code import is_stock
from ...contract.packing import Packing
from ...contract.values import encode
from .layers import borrow_weights

_LAYER = "mixed_precision_ops.<locals>.MixedPrecisionOps.Linear"
_METHODS = ("forward", "forward_comfy_cast_weights", "_forward")
_FP8_LAYOUTS = ("TensorCoreFP8Layout", "TensorCoreFP8E4M3Layout", "TensorCoreFP8E5M2Layout")
_INT8_LAYOUT = "TensorWiseINT8Layout"
_KNOWN_FIELDS = ("scale", "orig_dtype", "orig_shape", "is_weight", "convrot", "convrot_groupsize", "transposed")


def is_quantised_layer(layer: Any) -> bool:
    """Of ComfyUI's own, with one of comfy_kitchen's tensors. Older ComfyUIs have a tensor class of their own."""
    cls = type(layer)
    if (cls.__module__, cls.__qualname__) != ("comfy.ops", _LAYER) or not hasattr(layer.weight, "_params"):
        return False
    return all(is_stock(getattr(cls, name)) for name in _METHODS) and getattr(layer, "pre_quant_scale", None) is None


def weight_facts(weight: torch.Tensor) -> dict[str, Any]:
    """All that a block can learn of a weight without looking at its values."""
    is_quantised = isinstance(weight, getattr(sys.modules.get("comfy.quant_ops"), "QuantizedTensor", ()))
    own = vars(weight) if is_quantised else {}
    notes = {name: value for name, value in own.items() if type(value) is str}
    facts: dict[str, Any] = {
        "is_quantised": is_quantised,
        "shape": list(weight.shape),
        "dtype": weight.dtype,
        "notes": notes,
    }
    facts["hidden"] = [name for name in own if name.startswith(("_q", "_layout")) and name not in notes]
    if "_params" in own:
        fields = _fields(weight)
        facts["params"] = {name: value for name, value in fields.items() if not isinstance(value, torch.Tensor)}
        facts["hidden_params"] = [name for name in fields if name not in facts["params"]]
    return facts


def packing_of(layer: Any, weight: Any, dtype: torch.dtype) -> Packing | None:
    """As its forward decides for this weight and an input of this type. None if a patch makes it unpack the weight."""
    if layer.weight_function or layer.bias_function or not hasattr(weight, "_params"):
        return None
    layout, is_aligned = weight._layout_cls, not (layer.in_features % 16 or layer.out_features % 16)
    has_known_order = _has_known_order(weight._params)
    multiplies_packed = not (layer._full_precision_mm or getattr(layer, "comfy_force_cast_weights", False))
    if not multiplies_packed:
        if getattr(layer, "weight_lowvram_function", None) is not None:
            return None
        # Kitchen would multiply the other formats in low precision, given the packed tensor.
        is_fp8 = layout in _FP8_LAYOUTS and weight._params.scale.numel() == 1 and has_known_order
        return Packing(packing.UNPACKED, FP8_FORMATS[weight._qdata.dtype]) if is_fp8 else None
    rounds_input = sys.modules["comfy.quant_ops"].QUANT_ALGOS.get(layer.quant_format, {}).get("quantize_input", True)
    if rounds_input and weight.dtype != dtype:
        return None
    if layout == _INT8_LAYOUT and is_aligned and has_known_order and not weight._params.transposed:
        group = weight._params.convrot_groupsize if weight._params.convrot else 0
        if group in (0, *GROUPS):
            return Packing(packing.INT8, str(group), rounds_input=True)
    if layout in _FP8_LAYOUTS and is_aligned and has_known_order and weight._qdata.dtype == torch.float8_e4m3fn:
        return Packing(packing.FP8, rounds_input=True)
    try:
        fields = encode({**_fields(weight), "orig_dtype": dtype}, [weight._qdata])
    except Uncompilable:
        return None
    return Packing(packing.KITCHEN, json.dumps([layout, fields, rounds_input]), rounds_input=True)


def _has_known_order(params: Any) -> bool:
    """A field that Kiln has never heard of may say that the bytes were rearranged, as `tiled` does."""
    unknown = (field for field in dataclasses.fields(params) if field.name not in _KNOWN_FIELDS)
    return all(getattr(params, field.name) is field.default for field in unknown)


def _fields(weight: Any) -> dict[str, Any]:
    return {field.name: getattr(weight._params, field.name) for field in dataclasses.fields(weight._params)}


def packed_parts(layer: Any, chosen: Packing, weight: Any, bias: torch.Tensor | None) -> dict[str, torch.Tensor]:
    parts = {"weight": weight._qdata.view(torch.uint8) if chosen.kind == packing.UNPACKED else weight._qdata}
    if chosen.kind == packing.KITCHEN:
        parts |= {name: value for name, value in _fields(weight).items() if isinstance(value, torch.Tensor)}
    else:
        parts["scale"] = weight._params.scale.float().reshape(-1 if chosen.kind == packing.INT8 else ())
    if chosen.kind in (packing.FP8, packing.KITCHEN) and getattr(layer, "input_scale", None) is not None:
        parts["input_scale"] = layer.input_scale.float().reshape(())
    return parts if bias is None else {**parts, "bias": bias}


def borrow_packed(
    layer: Any, chosen: Packing, dtype: torch.dtype, device: torch.device
) -> tuple[Any, torch.Tensor | None, Callable[[], None] | None]:
    """Its weight, still packed, and its bias. Under dynamic VRAM, ComfyUI merges a LoRA and packs the result."""
    (weight, bias), give_back = borrow_weights(
        layer, layer.weight.dtype, dtype, device, is_on_own_stream=False, compute_dtype=dtype, want_requant=True
    )
    if packing_of(layer, weight, dtype) != chosen:
        if give_back is not None:
            give_back()
        raise Uncompilable("ComfyUI hands out a weight in another form than the one that it stores")
    return weight, bias, give_back
