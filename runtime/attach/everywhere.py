"""Attaches Kiln to every model and VAE that has no Kiln node, while the setting `apply` is `everywhere`."""

import functools

import comfy.samplers
import comfy.sd

from ..engine import engine
from .attachment import intercept
from .model import sample_by_default
from .vae import intercept_vae
from .wan_wrapper import intercept_wan_samplers


def follow_setting() -> None:
    """Until it is first on, ComfyUI's classes stay untouched. Afterwards the wrappers ask the setting at each call."""
    if engine().settings.applies_everywhere:
        _intercept_once()


@functools.cache
def _intercept_once() -> None:
    intercept(comfy.samplers.CFGGuider, "sample", sample_by_default)
    intercept_vae(comfy.sd.VAE)
    intercept_wan_samplers()
