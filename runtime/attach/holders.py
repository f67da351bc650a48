"""Finds Kiln's attachment in the calls of a VAE, an upscaler or a ControlNet, by wrappers on their classes."""

from functools import partial
from typing import Any

import comfy.cldm.cldm
import comfy.controlnet
from torch import nn

from ..engine import engine
from ..shield import Original
from ..subjects import CONTROLNET, UPSCALER, VAE, Subject
from .attachment import KEY, Attachment, intercept
from .defaults import default_attachment
from .node_runs import is_in_node, run_step, sizes_of

_VAE_METHODS = ("decode", "decode_tiled", "encode", "encode_tiled")


def intercept_vae(cls: type) -> None:
    for name in _VAE_METHODS:
        if hasattr(cls, name):
            intercept(cls, name, _vae_call)


def intercept_upscaler(cls: type) -> None:
    intercept(cls, "__call__", _upscaler_call)


def intercept_controlnet(control: Any) -> bool:
    """Tells whether it has a network that Kiln can reach."""
    # A Control-LoRA makes its network when sampling starts.
    is_lora = isinstance(control, comfy.controlnet.ControlLora)
    cls = comfy.cldm.cldm.ControlNet if is_lora else type(getattr(control, "control_model", None))
    if is_known := isinstance(control, comfy.controlnet.ControlNet) and issubclass(cls, nn.Module):
        intercept(cls, "forward", _controlnet_call, KEY)
    return is_known


def _vae_call(method: Original, vae: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _step(VAE, vae.first_stage_model, vars(vae).get(KEY), method, vae, args, kwargs)


def _upscaler_call(method: Original, upscaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _step(UPSCALER, upscaler.model, vars(upscaler).get(KEY), method, upscaler, args, kwargs)


def _controlnet_call(method: Original, network: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The attachment is among the ControlNet's extra arguments, which copies and other packs' conversions keep."""
    return _step(CONTROLNET, network, kwargs.pop(KEY, None), method, network, args, kwargs)


def _step(
    subject: Subject,
    network: object,
    attachment: Attachment | None,
    method: Original,
    holder: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    call, attachment = partial(method, holder, *args, **kwargs), attachment or default_attachment(holder)
    if not isinstance(network, nn.Module):
        return call()
    if attachment is None or attachment.node.is_off:
        if is_in_node():
            engine().journal.ledger.note_use(network, subject.name, is_attached=False)
        return call()
    method.is_strict = attachment.node.is_strict
    workload = type(network).__name__, method.function.__name__, sizes_of(*args, *kwargs.values())
    return run_step(subject, attachment, network, call, workload)
