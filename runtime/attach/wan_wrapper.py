"""Attaches Kiln to the models of ComfyUI-WanVideoWrapper, whose samplers call them past all of ComfyUI's wrappers.

One execution of a sampler node is a run, and each call of the model within it is a step.
"""

import inspect
from functools import partial
from typing import Any

from torch import nn

from ..blocks.swap import swapped
from ..dispatch.run import Run
from ..engine import engine
from ..options import NodeOptions
from ..shield import Original
from ..subjects import WAN_VIDEO
from .attachment import Attachment, intercept
from .defaults import default_attachment

_KEY = "kiln"
_SAMPLERS = ("WanVideoSampler", "WanVideoDiffusionForcingSampler")
"""The pack's other samplers call the first."""


def intercept_wan_samplers() -> None:
    """Does nothing where the pack is not installed."""
    import nodes

    for cls in filter(None, map(nodes.NODE_CLASS_MAPPINGS.get, _SAMPLERS)):
        intercept(cls, cls.FUNCTION, _sample)


def wrap_wan_model(patcher: Any, node: NodeOptions) -> Any:
    if engine().settings.mode == "off":
        return patcher
    intercept_wan_samplers()
    clone = patcher.clone()
    clone.set_attachments(_KEY, Attachment(node))
    return clone


def _sample(method: Original, sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
    patcher: Any = inspect.signature(method.function).bind_partial(sampler, *args, **kwargs).arguments.get("model")
    model = getattr(getattr(patcher, "model", None), "diffusion_model", None)
    attachment = (patcher.get_attachment(_KEY) or default_attachment(model)) if isinstance(model, nn.Module) else None
    if model is None or attachment is None or attachment.node.is_off:
        return method(sampler, *args, **kwargs)
    method.is_strict = attachment.node.is_strict
    run = engine().start_run(WAN_VIDEO, attachment.node, model, kept_blocks=attachment.blocks)
    try:
        if getattr(patcher.model, "pipeline", {}).get("compile_args"):
            # Dynamo would trace into Kiln's dispatch.
            aside = "the loader's compile_args compile this model, so Kiln stands aside"
            return run.stand_aside(partial(method, sampler, *args, **kwargs), aside)
        with swapped([(model, partial(_step, run, model))]):
            return method(sampler, *args, **kwargs)
    finally:
        run.finish()


def _step(run: Run, model: nn.Module, forward: Original, /, *args: Any, **kwargs: Any) -> Any:
    forward.is_strict = run.dispatch.node.is_strict
    step = partial(forward, *args, **kwargs)
    if run.is_in_step:
        return step()
    latents = kwargs.get("x", args[0] if args else None)
    shapes = tuple(getattr(each, "shape", None) for each in latents) if isinstance(latents, list) else None
    # The model keeps the state of its step caches, so no step can be run twice.
    return run.run_step(model, step, (type(model).__name__, shapes), is_repeatable=False)
