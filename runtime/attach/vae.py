"""Attaches Kiln to a VAE. Each decode or encode is a run of one step."""

import copy
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ..engine import engine
from ..options import NodeOptions
from ..shield import Original
from .attachment import Attachment, intercept

_METHODS = ("decode", "decode_tiled", "encode", "encode_tiled")
_is_running = ContextVar("kiln_vae_is_running", default=False)
_by_default: WeakKeyDictionary[Any, Attachment] = WeakKeyDictionary()


def _sizes(*arguments: Any) -> tuple[Any, ...]:
    """Of the picture or latent, and of the tiles."""
    return tuple(value if isinstance(value, int) else getattr(value, "shape", None) for value in arguments)


def _through_kiln(method: Original, vae: Any, /, *args: Any, **kwargs: Any) -> Any:
    step = partial(method, vae, *args, **kwargs)
    attachment: Attachment | None = getattr(vae, "kiln_attachment", None)
    if attachment is None and engine().settings.applies_everywhere:
        attachment = _by_default.setdefault(vae, Attachment(NodeOptions()))
    if attachment is None or attachment.node.is_off or _is_running.get() or (model := vae.first_stage_model) is None:
        return step()
    method.is_strict = attachment.node.is_strict
    run = engine().start_run("VAE", attachment.node, model, kept_blocks=attachment.blocks)
    token = _is_running.set(True)
    try:
        return run.run_step(
            model, step, (type(model).__name__, method.function.__name__, _sizes(*args, *kwargs.values()))
        )
    finally:
        _is_running.reset(token)
        run.finish()


def intercept_vae(cls: type) -> None:
    for name in _METHODS:
        if hasattr(cls, name):
            intercept(cls, name, _through_kiln)


def wrap_vae(vae: Any, node: NodeOptions) -> Any:
    if engine().settings.mode == "off":
        return vae
    intercept_vae(type(vae))
    attached = copy.copy(vae)
    attached.kiln_attachment = Attachment(node)
    return attached
