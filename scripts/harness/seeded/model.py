"""What the harness must know to sample a seeded model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .comfy_class import ComfyClass
from .flux import Flux
from .unet import UNet


@dataclass(frozen=True)
class Sizes:
    """One render's sizes, in pixels, frames and text tokens."""

    width: int
    height: int
    frames: int
    tokens: int

    def image(self, channels: int, shrink: int = 8) -> list[int]:
        return [1, channels, self.height // shrink, self.width // shrink]

    def video(self, channels: int, shrink: int = 8, shorten: int = 4) -> list[int]:
        return [1, channels, 1 + (self.frames - 1) // shorten, self.height // shrink, self.width // shrink]

    @property
    def length(self) -> int:
        """For sound and meshes, which have no picture: as many steps as the picture would have patches."""
        return self.width * self.height // 256


@dataclass(frozen=True)
class SeededModel:
    """An architecture, the dtype that its checkpoints are published in, and the settings it is sampled with."""

    architecture: UNet | Flux | ComfyClass
    dtype: str = "fp16"
    tokens: int = 77
    pooled_width: int = 0
    cfg: float = 4.0
    # The node that makes its empty latent.
    latent_node: str = "EmptyLatentImage"
    # A video model's default length.
    frames: int | None = None
    # Whether its text encoder gives an attention mask that the model requires.
    masks_text: bool = False
    # In place of `latent_node`, the shape of each stream of its latent: video and sound are two.
    streams: Callable[[Sizes], list[list[int]]] | None = None
    # Whether the first frame of `streams` is given. Its tokens then have a timestep of their own.
    first_frame: bool = False
    # What else its encoders and nodes put into the conditioning. The functions below stand for tensors.
    extras: Callable[[Sizes], Mapping[str, Any]] | None = None


def noise(*shape: int) -> dict[str, Any]:
    return {"draw": "noise", "shape": shape}


def ones(*shape: int) -> dict[str, Any]:
    return {"draw": "ones", "shape": shape}


def full_mask(*shape: int) -> dict[str, Any]:
    return {"draw": "full_mask", "shape": shape}


def token_ids(*shape: int) -> dict[str, Any]:
    return {"draw": "token_ids", "shape": shape}


def vision_output(*shape: int) -> dict[str, Any]:
    return {"draw": "vision_output", "shape": shape}
