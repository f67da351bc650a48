"""Puts Kiln's wrappers on ComfyUI's classes, for the switch and for the report. Until then those stay untouched."""

import functools
from typing import Any

import comfy.samplers
import comfy.sd

from .. import host
from ..engine import engine
from ..shield import Original
from .attachment import intercept
from .holders import intercept_controlnet, intercept_upscaler, intercept_vae
from .loaded import follow_loads, note_model_patches
from .model import sample_by_default
from .node_runs import follow_nodes
from .wan_wrapper import intercept_wan_samplers


def prepare_for_prompt(*, has_report: bool) -> None:
    """A report lists the models without a Kiln node too. The wrappers ask the setting `apply` at each call."""
    if engine().settings.applies_everywhere:
        _intercept_samplers()
    if engine().settings.applies_everywhere or (has_report and engine().settings.mode != "off"):
        _intercept_other_models()


@functools.cache
def _intercept_samplers() -> None:
    intercept(comfy.samplers.CFGGuider, "sample", _sample)
    intercept_wan_samplers()


@functools.cache
def _intercept_other_models() -> None:
    follow_nodes()
    follow_loads()
    intercept_vae(comfy.sd.VAE)
    for cls in host.upscaler_classes():
        intercept_upscaler(cls)


def _sample(sample: Original, guider: Any, /, *args: Any, **kwargs: Any) -> Any:
    if engine().settings.applies_everywhere:
        note_model_patches(guider.model_patcher)
        controls = [each.get("control") for conditions in guider.original_conds.values() for each in conditions]
        for control in filter(None, controls):
            intercept_controlnet(control)
            controls.append(getattr(control, "previous_controlnet", None))
    return sample_by_default(sample, guider, *args, **kwargs)
