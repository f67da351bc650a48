"""Attaches Kiln to a ControlNet, through the extra arguments that it hands to its model.

Copies keep those, and so do packs that convert a ControlNet into a class of their own. Nothing tells the model that
sampling is over, so a run is finished at the first sign of that, and at the latest when the prompt ends.
"""

import asyncio
import logging
import threading
import weakref
from functools import partial
from typing import Any

from torch import nn

from .. import host
from ..dispatch.run import Run
from ..engine import engine
from ..failure import KilnError
from ..options import NodeOptions
from ..shield import Original
from .attachment import Attachment, intercept

_ARGUMENT = "kiln_attachment"


class _OpenRuns(threading.local):
    def __init__(self) -> None:
        self.sampler: object = None
        self.runs: dict[tuple[weakref.ref[nn.Module], NodeOptions], Run] = {}


_open = _OpenRuns()


def finish_open_runs() -> None:
    while _open.runs:
        _open.runs.pop(next(iter(_open.runs))).finish()


def _forward(
    method: Original, model: nn.Module, /, *args: Any, kiln_attachment: Attachment | None = None, **kwargs: Any
) -> Any:
    step = partial(method, model, *args, **kwargs)
    if kiln_attachment is None or (node := kiln_attachment.node).is_off:
        return step()
    method.is_strict = node.is_strict
    run = _run_of(model, node)
    return run.run_step(model, step, _sizes(kwargs)) if run else step()


def _sizes(kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(getattr(kwargs.get(name), "shape", None) for name in ("x", "context"))


def _run_of(model: nn.Module, node: NodeOptions) -> Run | None:
    try:
        prompt = asyncio.get_running_loop()
    except RuntimeError:  # On one of several GPUs' own threads.
        return None
    if _open.sampler != host.running_node():
        finish_open_runs()
        _open.sampler = host.running_node()
    if (weakref.ref(model), node) not in _open.runs:
        # A Control-LoRA drops its whole model after sampling, to free the VRAM. So no blocks are kept either.
        key = weakref.ref(model, lambda _: finish_open_runs()), node
        _open.runs[key] = engine().start_run("ControlNet", node, model, may_unload=False)
        # Nodes run in the prompt's own event loop, which gets to this when they are done, even after a Cancel.
        prompt.call_soon(finish_open_runs)
    return _open.runs[weakref.ref(model), node]


def wrap_controlnet(control: Any, node: NodeOptions) -> Any:
    import comfy.cldm.cldm
    from comfy.controlnet import ControlLora, ControlNet

    if engine().settings.mode == "off":
        return control
    model = getattr(control, "control_model", None)
    # A Control-LoRA makes its model when sampling starts.
    cls = comfy.cldm.cldm.ControlNet if isinstance(control, ControlLora) else type(model)
    if isinstance(control, ControlNet) and issubclass(cls, nn.Module):
        intercept(cls, "forward", _forward, _ARGUMENT)
        attached = control.copy()
        attached.extra_args = {**attached.extra_args, _ARGUMENT: Attachment(node)}
        return attached
    reason = f"Kiln: a {type(control).__name__} is not a ControlNet that Kiln can compile."
    if node.is_strict:
        raise KilnError(reason)
    logging.getLogger("kiln").warning("%s It runs uncompiled.", reason)
    return control
