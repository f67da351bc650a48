"""Finds Kiln's attachment on the patcher with which a node loads a network, and takes that network's calls meanwhile.

That serves the networks which nodes call directly: encoders, interpolators, latent upscalers and model patches.
"""

from functools import partial
from typing import Any
from weakref import WeakSet

import comfy.model_base
import comfy.model_management
from torch import nn

from ..blocks.regions import find_regions
from ..blocks.swap import Swap, swapped
from ..engine import engine
from ..shield import Original
from ..subjects import INTERPOLATOR, LATENT_UPSCALER, MODEL, MODEL_PATCH, TEXT_ENCODER, VISION_ENCODER, Subject
from .attachment import KEY, Attachment, intercept
from .defaults import default_attachment
from .node_runs import is_in_node, run_step, sizes_of, swaps_until_node_ends

_BY_MODULE = {
    "comfy.clip_model": VISION_ENCODER,
    "comfy.image_encoders.dino": VISION_ENCODER,
    "comfy_extras.frame_interpolation_models.": INTERPOLATOR,
    "comfy.ldm.hunyuan_video.upsampler": LATENT_UPSCALER,
    "comfy.ldm.lightricks.latent_upsampler": LATENT_UPSCALER,
}
_METHODS = {
    # A text encoder's generation loop goes by other methods, and so is left alone.
    TEXT_ENCODER: ("encode_token_weights",),
    INTERPOLATOR: ("forward", "extract_features", "forward_multi_timestep"),
}
_model_patches: WeakSet[nn.Module] = WeakSet()


def follow_loads() -> None:
    intercept(comfy.model_management.LoadedModel, "model_load", _load)


def note_model_patches(patcher: Any) -> None:
    """Of a sampler's model. Their classes have nothing in common by which to know them."""
    _model_patches.update(each.model for each in patcher.model_patches_models())


def _subject_of(patcher: Any) -> Subject | None:
    if getattr(patcher, "is_clip", False) or hasattr(patcher.model, "encode_token_weights"):
        return TEXT_ENCODER
    module = type(patcher.model).__module__
    known = next((subject for start, subject in _BY_MODULE.items() if module.startswith(start)), None)
    return known or (MODEL_PATCH if patcher.model in _model_patches or patcher.get_attachment(KEY) else None)


def _load(load: Original, loaded: Any, /, *args: Any, **kwargs: Any) -> Any:
    result, patcher = load(loaded, *args, **kwargs), loaded.model
    if not (isinstance(network := patcher.model, nn.Module) and is_in_node()):
        return result
    ledger = engine().journal.ledger
    if isinstance(network, comfy.model_base.BaseModel):
        ledger.note_use(getattr(network, "diffusion_model", network), MODEL.name, is_attached=False)
    elif (subject := _subject_of(patcher)) is None:
        ledger.note_use(network, "", is_attached=engine().settings.applies_everywhere)
    else:
        attachment: Any = patcher.get_attachment(KEY) or default_attachment(patcher)
        is_attached = attachment is not None and not attachment.node.is_off
        ledger.note_use(network, subject.name, is_attached=is_attached)
        swaps = swaps_until_node_ends(network)
        for module, name in _entries(subject, network) if is_attached else ():
            handler = partial(_enter, subject, attachment, network, module, name)
            swaps.enter_context(swapped([(module, handler)], name))
    return result


def _entries(subject: Subject, network: nn.Module) -> list[tuple[nn.Module, str]]:
    """The methods whose outermost calls are steps. A patch's blocks are called one by one, between the model's."""
    methods = [(network, name) for name in _METHODS.get(subject, ("forward",)) if hasattr(network, name)]
    return methods + [(region, "forward") for region in find_regions(network) if subject is MODEL_PATCH]


def _enter(
    subject: Subject,
    attachment: Attachment,
    network: nn.Module,
    module: nn.Module,
    name: str,
    method: Original,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not isinstance(entry := vars(module).get(name), Swap):
        # Other code has wrapped the method since, and a step would run that wrapper again.
        return method(*args, **kwargs)

    def in_its_place(*args: Any, **kwargs: Any) -> Any:
        """Where the entry is a block, the step has put its region here."""
        current = vars(module).get(name, entry)
        return (entry.inner if current is entry else current)(*args, **kwargs)

    method.function, method.is_strict = in_its_place, attachment.node.is_strict
    workload = type(module).__name__, name, sizes_of(*args, *kwargs.values())
    # A patch's blocks may write to their inputs.
    is_repeatable = subject is not MODEL_PATCH
    call = partial(method, *args, **kwargs)
    return run_step(subject, attachment, network, call, workload, is_repeatable=is_repeatable)
