"""Attaches Kiln to whatever model is on a wire. The result is a copy of the same class, with the same weights."""

import copy
import logging
from typing import Any

import comfy.controlnet
import comfy.model_base
import comfy.model_patcher
import comfy.sd

from .. import host
from ..engine import engine
from ..failure import KilnError
from ..options import NodeOptions
from .attachment import KEY, Attachment
from .holders import intercept_controlnet, intercept_upscaler, intercept_vae
from .loaded import follow_loads
from .model import wrap_model
from .node_runs import follow_nodes
from .wan_wrapper import wrap_wan_model


def attach(source: Any, node: NodeOptions) -> Any:
    """Gives `source` itself, with a warning, if it is no model that Kiln can reach."""
    if engine().settings.mode == "off":
        return source
    follow_nodes()
    if (attached := _attached(source, node)) is not None:
        return attached
    reason = f"Kiln: a {type(source).__name__} is not a model that Kiln can compile."
    if node.is_strict:
        raise KilnError(reason)
    logging.getLogger("kiln").warning("%s It runs uncompiled.", reason)
    return source


def _attached(source: Any, node: NodeOptions) -> Any:
    if isinstance(source, comfy.model_patcher.ModelPatcher):
        if isinstance(source.model, comfy.model_base.BaseModel):
            return (wrap_wan_model if hasattr(source.model, "pipeline") else wrap_model)(source, node)
        return _with_attachment(source.clone(), node)
    if isinstance(source, comfy.controlnet.ControlBase):
        if not intercept_controlnet(source):
            return None
        attached = source.copy()
        attached.extra_args = {**attached.extra_args, KEY: Attachment(node)}
        return attached
    is_vae = isinstance(source, comfy.sd.VAE) or hasattr(source, "first_stage_model")
    if is_vae or isinstance(source, host.upscaler_classes()):
        (intercept_vae if is_vae else intercept_upscaler)(type(source))
        attached = copy.copy(source)
        setattr(attached, KEY, Attachment(node))
        return attached
    if isinstance(getattr(source, "patcher", None), comfy.model_patcher.ModelPatcher):
        attached = source.clone() if isinstance(source, comfy.sd.CLIP) else copy.copy(source)
        attached.patcher = _with_attachment(source.patcher.clone(), node)
        return attached
    return None


def _with_attachment(patcher: Any, node: NodeOptions) -> Any:
    follow_loads()
    patcher.set_attachments(KEY, Attachment(node))
    return patcher
