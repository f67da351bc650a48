"""Kiln's own streams for copying weights to the card.

Each of ComfyUI's streams has one buffer, which the next layer but one overwrites. A compiled block needs all its
layers at once, so ComfyUI's code is handed a stream that nobody else can get, and with it a buffer.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management as management
import torch

_TAKING_TURNS = 2
"""One block's weights arrive while the kernels of the last still read theirs."""

_usual: dict[torch.device, Any] = {}
_free: dict[torch.device, deque[Any]] = {}
_substitution = threading.RLock()


class CopyStream:
    """What is copied on it stays whole until `release`. If ComfyUI copies on the compute stream, so does this."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device not in _usual:
            _usual[device] = management.get_offload_stream(device)
            _free[device] = deque(_new_stream(device) for _ in range(_TAKING_TURNS))
        self._stream = _free[device].popleft() if _free[device] else _new_stream(device)

    @contextlib.contextmanager
    def in_comfyuis_place(self) -> Iterator[None]:
        with (
            _substitution,
            _replacing("get_offload_stream", lambda _: self._stream),
            _replacing("get_cast_buffer", _new_buffer),
        ):
            yield

    @contextlib.contextmanager
    def unawaited(self) -> Iterator[None]:
        """Within it, ComfyUI's code does not have the compute stream wait for the copies. Call `await_copies` later."""
        with _substitution, _replacing("sync_stream", lambda *_: None):
            yield

    def await_copies(self) -> None:
        """The kernels that are queued from now on wait for them. The host does not."""
        management.sync_stream(self._device, self._stream)

    def release(self) -> None:
        """Its next copy waits for the kernels that are queued now."""
        if self._stream is not None:
            self._stream.wait_stream(management.current_stream(self._device))
        _free[self._device].append(self._stream)


def _new_stream(device: torch.device) -> Any:
    if (usual := _usual[device]) is None:
        return None
    stream = type(usual)(device=device)
    if hasattr(usual, "as_context"):
        stream.as_context = usual.as_context
    return stream


def _new_buffer(stream: Any, device: torch.device, size: int, layer: object) -> torch.Tensor:
    with stream.as_context(stream) if hasattr(stream, "as_context") else stream:
        return torch.empty(size, dtype=torch.int8, device=device)


@contextlib.contextmanager
def _replacing(name: str, function: Callable[..., Any]) -> Iterator[None]:
    """For this thread only, since each of several GPUs has one."""
    if (usual := getattr(management, name, None)) is None:
        yield
        return
    thread = threading.get_ident()
    setattr(management, name, lambda *args: (function if threading.get_ident() == thread else usual)(*args))
    try:
        yield
    finally:
        setattr(management, name, usual)
