"""Seeded upscalers, interpolators, encoders, model patches and video VAEs, from ComfyUI's classes and loaders."""

import importlib
import json
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import comfy.ops
import comfy.sd
import folder_paths
import nodes
import torch
from comfy.comfy_types import IO
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from .encoders import ENCODERS, constructed, seed_weights

Make = Callable[[], Any]


_OPS = {"operations": comfy.ops.disable_weight_init}
_SWIN = {"upscale": 4, "window_size": 8, "img_size": 48, "mlp_ratio": 2.0, "upsampler": "pixelshuffle"}
_LTX_UPSCALER = {"in_channels": 128, "mid_channels": 64, "num_blocks_per_stage": 2, "dims": 3}
_LTX_VAE = {
    "dims": 3,
    "latent_channels": 128,
    "encoder_base_channels": 16,
    "decoder_base_channels": 64,
    "encoder_blocks": [["res_x", {"num_layers": 1}], *[["compress_all_res", {"multiplier": 2}]] * 3],
    "decoder_blocks": [*[["compress_all", {"residual": True}]] * 3, ["res_x", {"num_layers": 2}]],
    "norm_layer": "pixel_norm",
    "patch_size": 4,
    "latent_log_var": "uniform",
}


def _class(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def _through_loader(loader: str, folder: str, path: str, gain: float = 1.0, **arguments: Any) -> Any:
    network = seed_weights(constructed(_class(path), **arguments), gain)
    file = Path(folder_paths.get_folder_paths(folder)[0], f"{uuid.uuid4().hex}.safetensors")
    file.parent.mkdir(parents=True, exist_ok=True)
    config = json.dumps({name: value for name, value in arguments.items() if name not in _OPS})
    save_file({name: each.contiguous() for name, each in network.state_dict().items()}, file, {"config": config})
    node = nodes.NODE_CLASS_MAPPINGS[loader]
    return node.execute(file.name)[0]


def _upscaler(name: str, gain: float, **arguments: Any) -> Make:
    def make() -> Any:
        path = f"spandrel.architectures.{name}.{name}"
        upscaler = _through_loader("UpscaleModelLoader", "upscale_models", path, gain, **arguments)
        # A picture that is clamped to black and white would hide a difference.
        *_, last_bias = upscaler.model.parameters()
        last_bias.data += 0.5 * (name in ("ESRGAN", "SPAN"))
        return upscaler

    return make


def _interpolator(path: str) -> Make:
    path = f"comfy_extras.frame_interpolation_models.{path}"
    return partial(_through_loader, "FrameInterpolationModelLoader", "frame_interpolation", path, 0.5)


def _latent_upscaler(path: str, **arguments: Any) -> Make:
    return partial(_through_loader, "LatentUpscaleModelLoader", "latent_upscale_models", path, **arguments)


def _vae(path: str, narrowed: str = "", changes: dict[str, Any] | None = None, **arguments: Any) -> Make:
    """ComfyUI builds most video VAEs at one size. The class `narrowed` is given `changes` meanwhile."""

    def make() -> Any:
        cls = _class(narrowed or path)
        with mock.patch(narrowed or path, lambda *args, **kwargs: cls(*args, **kwargs | (changes or {}))):
            weights = seed_weights(constructed(_class(path), **arguments), 0.7).state_dict()
            for name in weights:
                if name.endswith(("of-means", "latents_mean", "latents_std")):
                    weights[name].fill_("std" in name)
            return comfy.sd.VAE(sd=weights, metadata={"config": json.dumps({"vae": arguments.get("config")})})

    return make


def _trained_vae() -> Any:
    return comfy.sd.VAE(
        sd=load_file(hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors"))
    )


def _model_patch() -> Any:
    import comfy.model_management as devices
    from comfy.model_patcher import ModelPatcher

    cls = _class("comfy_extras.nodes_model_patch.QwenImageBlockWiseControlNet")
    network = seed_weights(constructed(cls, num_layers=1, operations=comfy.ops.manual_cast), 1.0)
    return ModelPatcher(network, devices.get_torch_device(), devices.unet_offload_device())


_WAN_22 = {"dim": 16, "dec_dim": 64, "z_dim": 48, "dim_mult": [1, 1, 1, 1], "temperal_downsample": [False, True, True]}
_MINIMAX = "comfy.ldm.minimax.vae"
NETWORKS: dict[str, Make] = {
    "esrgan": _upscaler("ESRGAN", 0.6, num_blocks=2),
    "esrgan-full": _upscaler("ESRGAN", 0.6),
    "compact": _upscaler("Compact", 0.8, num_conv=4),
    "span": _upscaler("SPAN", 0.5, num_in_ch=3, num_out_ch=3, norm=False),
    "swinir": _upscaler("SwinIR", 0.5, embed_dim=60, depths=[4], num_heads=[6], **_SWIN),
    "swinir-full": _upscaler("SwinIR", 0.5, embed_dim=180, depths=[6] * 6, num_heads=[6] * 6, **_SWIN),
    "dat": _upscaler("DAT", 0.5, embed_dim=180, depth=[4, 4], num_heads=[6, 6], split_size=[8, 16], upscale=2),
    "rife": _interpolator("ifnet.IFNet"),
    "film": _interpolator("film_net.FILMNet"),
    "ltx-upscaler": _latent_upscaler("comfy.ldm.lightricks.latent_upsampler.LatentUpsampler", **_LTX_UPSCALER, **_OPS),
    "hunyuan-upscaler": _latent_upscaler(
        "comfy.ldm.hunyuan_video.upsampler.SRModel3DV2", in_channels=32, out_channels=32, num_blocks=2
    ),
    "model-patch": _model_patch,
    "trained-vae": _trained_vae,
    "wan22-vae": _vae("comfy.ldm.wan.vae2_2.WanVAE", changes=_WAN_22),
    "ltx-vae": _vae("comfy.ldm.lightricks.vae.causal_video_autoencoder.VideoVAE", config=_LTX_VAE),
    "minimax-vae": _vae(f"{_MINIMAX}.MiniMaxH3VideoVAE", f"{_MINIMAX}.ViT3DDecoder", {"num_layers": 2, "heads": 4}),
    "seedvr2-vae": _vae(
        "comfy.ldm.seedvr.vae.VideoAutoencoderKLWrapper",
        "comfy.ldm.seedvr.vae.Decoder3D",
        {"block_out_channels": (64,) * 4},
    ),
    **ENCODERS,
}
_NEWER = ("rife", "film", "ltx-upscaler", "minimax-vae", "seedvr2-vae")
"""An older ComfyUI lacks these."""


class SeededNetwork:
    CATEGORY = "harness"
    FUNCTION = "make"
    RETURN_TYPES = (IO.ANY,)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        has_newer = "FrameInterpolate" in nodes.NODE_CLASS_MAPPINGS
        return {"required": {"name": ([name for name in NETWORKS if has_newer or name not in _NEWER],)}}

    def make(self, name: str) -> tuple[Any]:
        return (NETWORKS[name](),)


class Fresh:
    """Passes anything on and is never cached, so that what follows runs again."""

    CATEGORY = "harness"
    FUNCTION = "forward"
    RETURN_TYPES = (IO.ANY,)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"value": (IO.ANY,)}}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> str:
        return uuid.uuid4().hex

    def forward(self, value: Any) -> tuple[Any]:
        return (value,)


class AsLatent:
    """Lets SaveLatent store pictures without rounding them, a conditioning or a vision encoder's output."""

    CATEGORY = "harness"
    FUNCTION = "wrap"
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"value": (IO.ANY,)}}

    def wrap(self, value: Any) -> tuple[dict[str, torch.Tensor]]:
        if isinstance(value, dict):
            return (value,)
        return ({"samples": value[0][0] if isinstance(value, list) else getattr(value, "last_hidden_state", value)},)


class Noise:
    CATEGORY = "harness"
    FUNCTION = "draw"
    RETURN_TYPES = ("LATENT", "IMAGE")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"shape": ("STRING",)}}

    def draw(self, shape: str) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        sizes = json.loads(shape)
        return {"samples": torch.randn(sizes, generator=generator)}, torch.rand(sizes, generator=generator)
