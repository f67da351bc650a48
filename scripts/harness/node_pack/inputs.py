"""Nodes that feed a sampler without a text encoder or an image file."""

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
        extras = {"pooled_output": torch.randn(1, pooled, generator=generator)} if pooled else {}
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
