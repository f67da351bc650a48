"""Loads Q4_K weights into layers that work as those of ComfyUI-GGUF do: they unpack at each call, then apply LoRAs."""

import enum
import functools
import json
import os
import runpy
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.utils
import folder_paths
import torch

_BLOCK_WEIGHTS, _BLOCK_BYTES = 256, 144
_Format = enum.Enum("_Format", ["Q4_K"])


@functools.cache
def _unpacker() -> Any:
    """By location, as a server may have no Kiln. A test holds this function to GGUF's own library."""
    return runpy.run_path(str(Path(os.environ["HARNESS_PACK_ROOT"]) / "backends" / "ops" / "gguf_blocks.py"))["unpack"]


class _Packed(torch.Tensor):
    tensor_type = _Format.Q4_K
    patches: Any = ()

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size((self.size(0), self.size(1) // _BLOCK_BYTES * _BLOCK_WEIGHTS))

    def detach(self) -> "_Packed":
        return self


class _Ops(comfy.ops.manual_cast):
    class Linear(comfy.ops.manual_cast.Linear):
        def __init__(self, in_features: int, out_features: int, bias: bool = True, **_: object) -> None:
            torch.nn.Module.__init__(self)
            self.in_features, self.out_features = in_features, out_features
            self.weight: Any = None
            self.bias: Any = None

        def _load_from_state_dict(self, tensors: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
            for name in ("weight", "bias"):
                if prefix + name in tensors:
                    setattr(self, name, torch.nn.Parameter(tensors[prefix + name], requires_grad=False))

        def forward_comfy_cast_weights(self, input: torch.Tensor) -> Any:
            if not isinstance(self.weight, _Packed):
                return super().forward_comfy_cast_weights(input)
            weight = _unpacker()(self.weight.as_subclass(torch.Tensor).to(input.device), "Q4_K").to(input.dtype)
            for key, patches in self.weight.patches:
                weight = comfy.lora.calculate_weight(patches, weight, key)
            return torch.nn.functional.linear(input, weight, None if self.bias is None else self.bias.to(input))

    class LayerNorm(comfy.ops.manual_cast.LayerNorm):
        """That pack has its own class for norms too."""


class _Patcher(comfy.model_patcher.ModelPatcher):
    def patch_weight_to_device(self, key: str, *args: Any, **kwargs: Any) -> Any:
        weight = comfy.utils.get_attr(self.model, key)
        if not isinstance(weight, _Packed):
            return super().patch_weight_to_device(key, *args, **kwargs)
        weight.patches = [(key, self.patches[key])] if key in self.patches else []
        return None


class GgufLoader:
    """A JSON file beside the model may say which of its tensors to load under each name."""

    CATEGORY = "harness"
    FUNCTION = "load"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"unet_name": ("STRING",)}, "optional": {"weight_dtype": (["default"],)}}

    def load(self, unet_name: str, weight_dtype: str = "default") -> tuple[Any]:
        path = Path(folder_paths.get_full_path_or_raise("diffusion_models", unet_name))
        tensors = comfy.utils.load_torch_file(str(path))
        if (names := path.with_suffix(".json")).exists():
            tensors = {name: tensors[source] for name, source in json.loads(names.read_bytes()).items()}
        tensors = {
            name: each.as_subclass(_Packed) if each.dtype == torch.uint8 else each for name, each in tensors.items()
        }
        patcher = comfy.sd.load_diffusion_model_state_dict(tensors, {"custom_operations": _Ops})
        return (_Patcher(patcher.model, patcher.load_device, patcher.offload_device),)
