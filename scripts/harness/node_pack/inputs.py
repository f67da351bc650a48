"""Nodes that feed a sampler or a VAE without a text encoder or an image file."""

import json
import uuid
from types import SimpleNamespace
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
        return {
            **_integers("seed", "tokens", "width", "pooled"),
            "optional": {"masked": ("BOOLEAN",), "more": ("STRING", {"default": "{}"})},
        }

    def draw(
        self, seed: int, tokens: int, width: int, pooled: int, masked: bool = False, more: str = "{}"
    ) -> tuple[list[Any]]:
        """`more` is further entries as JSON, with tensors described as in `seeded/model.py`."""
        generator = torch.Generator().manual_seed(seed)
        context = torch.randn(1, tokens, width, generator=generator)
        extras = {"pooled_output": torch.randn(1, pooled, generator=generator) if pooled else None}
        if masked:
            # The last quarter is padding.
            extras["attention_mask"] = (torch.arange(tokens) < tokens - tokens // 4).long()[None]
        extras |= json.loads(more, object_hook=lambda entry: _drawn(entry, generator))
        return ([[context, extras]],)


def _drawn(entry: dict[str, Any], generator: torch.Generator) -> Any:
    if "draw" not in entry:
        return entry
    if entry["draw"] == "ones":
        return torch.ones(entry["shape"])
    if entry["draw"] == "full_mask":
        return torch.ones(entry["shape"], dtype=torch.long)
    if entry["draw"] == "token_ids":
        return torch.randint(1, 1000, entry["shape"], generator=generator)
    values = torch.randn(entry["shape"], generator=generator)
    if entry["draw"] == "vision_output":
        return SimpleNamespace(last_hidden_state=values, penultimate_hidden_states=values)
    return values


class LatentStreams:
    """An empty latent with a stream for each of `shapes`, which is JSON. `first_frame` gives the first stream one."""

    CATEGORY = "harness"
    FUNCTION = "make"
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"shapes": ("STRING",), "first_frame": ("BOOLEAN",)}}

    def make(self, shapes: str, first_frame: bool) -> tuple[dict[str, Any]]:
        streams = [torch.zeros(shape) for shape in json.loads(shapes)]
        if not first_frame:
            return ({"samples": _joined(streams)},)
        masks = [torch.ones_like(stream) for stream in streams]
        streams[0][:, :, 0].normal_(generator=torch.Generator().manual_seed(0))
        masks[0][:, :, 0] = 0
        return ({"samples": _joined(streams), "noise_mask": _joined(masks)},)


def _joined(streams: list[torch.Tensor]) -> Any:
    if len(streams) == 1:
        return streams[0]
    from comfy.nested_tensor import NestedTensor  # Older versions lack it, and the models that need it.

    return NestedTensor(streams)


class FlatLatent:
    """Lets SaveLatent store a latent of several streams."""

    CATEGORY = "harness"
    FUNCTION = "flatten"
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"latent": ("LATENT",)}}

    def flatten(self, latent: dict[str, Any]) -> tuple[dict[str, torch.Tensor]]:
        return ({"samples": torch.cat([stream.flatten(1) for stream in latent["samples"].unbind()], dim=1)},)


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
