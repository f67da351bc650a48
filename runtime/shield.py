"""Keeps an error in Kiln's own code from ending a prompt.

Wherever ComfyUI's or a pack's code calls into Kiln, it does so through `shielded`. This module is what is left to
fail, so it imports nothing of ComfyUI, and its way around an error calls almost nothing else of Kiln.
"""

import logging
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .failure import BUG_ADVICE, KilnError, is_device_fault

_NO_RESULT = object()

log = logging.getLogger("kiln")


class _Fault(NamedTuple):
    prompt_id: str
    reason: str


_fault: _Fault | None = None


class Original:
    """What would have run without Kiln. It notes how it ended, since it may keep state and must not run again."""

    __slots__ = ("function", "has_raised", "is_strict", "result")

    def __init__(self, function: Any) -> None:
        self.function, self.result, self.has_raised = function, _NO_RESULT, False
        self.is_strict = False
        """Set by a handler whose node has `on_failure=error`, where Kiln's own errors do end the prompt."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.result, self.has_raised = _NO_RESULT, True
        self.result = self.function(*args, **kwargs)
        self.has_raised = False
        return self.result


def shielded(handler: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gives `handler(Original(function), *args, **kwargs)`, or what `function` gives if the handler itself fails.

    A handler must leave the arguments as they are until nothing of its own can fail any more.
    """
    # Dynamo is tracing when another node has compiled the code around this call.
    if torch.compiler.is_dynamo_compiling() or (_fault is not None and fault()):
        return function(*args, **kwargs)
    original = Original(function)
    try:
        return handler(original, *args, **kwargs)
    except Exception as error:
        if original.has_raised or original.is_strict or _must_end_prompt(error):
            raise
        stand_aside(error)
    return function(*args, **kwargs) if original.result is _NO_RESULT else original.result


def stand_aside(error: Exception) -> None:
    """Warn of an error in Kiln's own code, and stay out of the rest of the running prompt."""
    global _fault
    if fault():
        return
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    reason = f"Kiln met an error in its own code ({cause}), and stands aside for the rest of this prompt"
    log.warning("Kiln: %s. The picture is not affected. %s", reason, BUG_ADVICE, exc_info=error)
    if (prompt_id := _prompt_id()) is not None:
        _fault = _Fault(prompt_id, reason)


def fault() -> str:
    """Why Kiln stands aside in the running prompt. Empty if it does not."""
    global _fault
    if _fault is None or (prompt_id := _prompt_id()) is None:
        return ""
    if prompt_id != _fault.prompt_id:
        # Asking ComfyUI within a step counts as other code, and would keep every later step from being replayed.
        _fault = None
    return _fault.reason if _fault else ""


def _prompt_id() -> str | None:
    ask = getattr(sys.modules.get("comfy_execution.utils"), "get_executing_context", None)
    return getattr(ask and ask(), "prompt_id", None)


def _must_end_prompt(error: Exception) -> bool:
    cancel = getattr(sys.modules.get("comfy.model_management"), "InterruptProcessingException", KilnError)
    return isinstance(error, (KilnError, cancel)) or is_device_fault(error)
