"""Text and vision encoders of ComfyUI's own classes, with seeded weights or with those of a trained T5."""

import json
import math
import sys
import tempfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest import mock

import comfy.clip_model
import comfy.clip_vision
import comfy.sd
import comfy.sd1_clip
import comfy.text_encoders.llama
import comfy.text_encoders.t5
import torch
from comfy.supported_models_base import ClipTarget
from comfy.text_encoders.sa_t5 import T5BaseTokenizer
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

Network = TypeVar("Network", bound=nn.Module)

_TRANSFORMER = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 3}
_CLIP = {**_TRANSFORMER, "hidden_act": "quick_gelu", "projection_dim": 256}
_VIT_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 24}
_T5 = {"d_kv": 64, "dense_act_fn": "gelu_pytorch_tanh", "is_gated_act": True, "model_type": "t5", "vocab_size": 32128}
_T5_TOKENS = {"end": 1, "pad": 0}


def constructed(cls: Callable[..., Network], /, **arguments: Any) -> Network:
    """Under dynamic VRAM, ComfyUI's layers would get their weights only from a file."""
    switch = sys.modules.get("comfy.memory_management", SimpleNamespace())
    with mock.patch.object(switch, "aimdo_enabled", False, create=True):
        return cls(**arguments)


def seed_weights(network: Network, gain: float) -> Network:
    """With a `gain` of 1, a layer keeps its input's variance. None starts at zero, so each one matters."""
    for name, weight in network.named_parameters():
        values = weight.data.uniform_(-1, 1, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        if math.prod(weight.shape[1:]) > 1 and name.endswith("weight"):
            values *= gain * math.sqrt(3 / math.prod(weight.shape[1:]))
        else:
            values.mul_(0.05 if "bias" in name else 0.2).add_(name.endswith(("weight", "gamma")))
    return network


def _text_encoder(
    cls: type, config: dict[str, Any], tokenizer: type, weights: dict[str, torch.Tensor] | None = None, **more: Any
) -> Any:
    def network(**arguments: Any) -> nn.Module:
        inner = partial(comfy.sd1_clip.SDClipModel, model_class=cls, textmodel_json_config=config, **more)
        made: nn.Module = constructed(comfy.sd1_clip.SD1ClipModel, clip_model=inner, **arguments)
        if weights is None:
            return seed_weights(made, 0.7)
        made.get_submodule("clip_l.transformer").load_state_dict(weights)
        return made

    target = ClipTarget(partial(comfy.sd1_clip.SD1Tokenizer, tokenizer=tokenizer), network)
    return comfy.sd.CLIP(target, model_options={"dtype": torch.float32})


def _t5(width: int, depth: int) -> Any:
    config = {**_T5, "d_model": width, "d_ff": 8 * width // 3, "num_heads": width // 64, "num_layers": depth}
    return _text_encoder(comfy.text_encoders.t5.T5, config, T5BaseTokenizer, special_tokens=_T5_TOKENS)


def _trained_t5(repository: str) -> Any:
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text(encoding="utf-8"))
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    encoder = {
        name: each for name, each in weights.items() if name.startswith(("encoder.block", "encoder.final", "shared"))
    }
    return _text_encoder(comfy.text_encoders.t5.T5, config | _T5, T5BaseTokenizer, encoder, special_tokens=_T5_TOKENS)


def _vision_encoder(**sizes: int) -> Any:
    config = {**_CLIP, "patch_size": 14, "num_channels": 3, "model_type": "clip_vision_model", **sizes}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "config.json")).write_text(json.dumps(config), encoding="utf-8")
        encoder = constructed(comfy.clip_vision.ClipVisionModel, json_config=str(file))
    seed_weights(encoder.model, 1.0)
    return encoder


ENCODERS: dict[str, Callable[[], Any]] = {
    "clip": partial(
        _text_encoder,
        comfy.clip_model.CLIPTextModel,
        {**_CLIP, "max_position_embeddings": 77, "eos_token_id": 49407},
        comfy.sd1_clip.SDTokenizer,
    ),
    "t5": partial(_t5, 192, 3),
    "t5-large": partial(_t5, 1024, 24),
    "trained-t5": partial(_trained_t5, "google/flan-t5-small"),
    "qwen": partial(
        _text_encoder,
        comfy.text_encoders.llama.Qwen25_3B,
        {**_TRANSFORMER, "num_key_value_heads": 2, "vocab_size": 32128},
        T5BaseTokenizer,
        special_tokens=_T5_TOKENS,
        enable_attention_masks=True,
    ),
    "clip-vision": partial(_vision_encoder, image_size=112),
    "clip-vision-large": partial(_vision_encoder, image_size=224, **_VIT_LARGE),
}


class EncoderLora:
    """A seeded LoRA on every linear layer of a text encoder."""

    CATEGORY = "harness"
    FUNCTION = "patch"
    RETURN_TYPES = ("CLIP",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"clip": ("CLIP",)}}

    def patch(self, clip: Any) -> tuple[Any]:
        generator, lora = torch.Generator().manual_seed(0), {}
        for name, layer in clip.cond_stage_model.named_modules():
            if isinstance(layer, nn.Linear):
                for part, shape in (("up", (layer.out_features, 4)), ("down", (4, layer.in_features))):
                    lora[f"text_encoders.{name}.lora_{part}.weight"] = 0.1 * torch.randn(shape, generator=generator)
        return (comfy.sd.load_lora_for_models(None, clip, lora, 0, 1)[1],)
