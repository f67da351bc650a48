"""The kinds of model that Kiln attaches to, and how it treats each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Subject:
    name: str
    runs_within_sampler: bool = False
    """The sampler's models must stay loaded then, and its steps should all take the same code."""
    runs_within_step: bool = False
    """The sampler's model may be streaming weights meanwhile, so nothing is recorded."""
    runs_once: bool = False
    """For each prompt. It is built last, and by default only when that would be repaid."""
    works_on_pixels: bool = False
    """Its layers are small and their inputs large, so smaller modules count as blocks."""
    may_be_one_block: bool = False


MODEL = Subject("Model")
WAN_VIDEO = Subject("WanVideo")
VAE = Subject("VAE")
CONTROLNET = Subject("ControlNet", runs_within_sampler=True)
MODEL_PATCH = Subject("Model patch", runs_within_sampler=True, runs_within_step=True)
UPSCALER = Subject("Upscaler", works_on_pixels=True, may_be_one_block=True)
INTERPOLATOR = Subject("Interpolator", works_on_pixels=True)
LATENT_UPSCALER = Subject("Latent upscaler")
TEXT_ENCODER = Subject("Text encoder", runs_once=True)
VISION_ENCODER = Subject("Vision encoder", runs_once=True)
