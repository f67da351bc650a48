"""Nodes that feed a sampler or a VAE without a text encoder or an image file."""

import uuid
from typing import Any

import torch


def _integers(*names: str) -> dict[str, Any]:
    return {"required": {name: ("INT", {"min": 0, "max": 2**32}) for name in names}}


class SeededConditioning:
    CATEGORY = "harness"
    FUNCTION = "draw"
    RETURN_TYPES = ("CONDITIONING",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {**_integers("seed", "tokens", "width", "pooled"), "optional": {"masked": ("BOOLEAN",)}}

    def draw(self, seed: int, tokens: int, width: int, pooled: int, masked: bool = False) -> tuple[list[Any]]:
        generator = torch.Generator().manual_seed(seed)
        context = torch.randn(1, tokens, width, generator=generator)
        extras = {"pooled_output": torch.randn(1, pooled, generator=generator) if pooled else None}
        if masked:
            # The last quarter is padding.
            extras["attention_mask"] = (torch.arange(tokens) < tokens - tokens // 4).long()[None]
        return ([[context, extras]],)


class SeededImage:
    CATEGORY = "harness"
    FUNCTION = "draw"
    RETURN_TYPES = ("IMAGE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return _integers("seed", "width", "height")

    def draw(self, seed: int, width: int, height: int) -> tuple[torch.Tensor]:
        return (torch.rand(1, height, width, 3, generator=torch.Generator().manual_seed(seed)),)


class VAENoise:
    """A latent and pictures of the same size, for this VAE. It is never cached, so the VAE runs again."""

    CATEGORY = "harness"
    FUNCTION = "draw"
    RETURN_TYPES = ("LATENT", "IMAGE")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",), **_integers("width", "height", "frames")["required"]}}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> str:
        return uuid.uuid4().hex

    def draw(self, vae: Any, width: int, height: int, frames: int) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        ratio = vae.spacial_compression_decode()
        if frames_per_latent := vae.temporal_compression_decode():
            leading = [1, vae.latent_channels, 1 + (frames - 1) // frames_per_latent]
        else:
            leading = [frames, vae.latent_channels]
        latent = torch.randn(*leading, height // ratio, width // ratio, generator=generator)
        return {"samples": latent}, torch.rand(frames, height, width, 3, generator=generator)


class ImageAsLatent:
    """Lets SaveLatent store pictures without rounding them."""

    CATEGORY = "harness"
    FUNCTION = "wrap"
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"image": ("IMAGE",)}}

    def wrap(self, image: torch.Tensor) -> tuple[dict[str, torch.Tensor]]:
        return ({"samples": image},)


class FreshLatent:
    """Passes a latent on and is never cached, so the sampler runs again while the model stays loaded.

    A link to `after` holds that sampler back until another has finished.
    """

    CATEGORY = "harness"
    FUNCTION = "forward"
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"latent": ("LATENT",)}, "optional": {"after": ("LATENT",)}}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> str:
        return uuid.uuid4().hex

    def forward(self, latent: Any, after: Any = None) -> tuple[Any]:
        return (latent,)
