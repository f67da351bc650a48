"""Lets the next start tell whether the server died inside an artifact.

An artifact is called through a function that bears its name, so the stacks that the fault handler writes show it. A
shutdown or an outside kill leaves no stacks, and a crash elsewhere leaves no name. That costs no system call, and needs
no mapped file, a write to which kills the process once the disk is full or the file is cut.
"""

import atexit
import contextlib
import faulthandler
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, unquote

from ...store import Scratch, abandoned_scratch, sweep_scratch
from ..failure import Failure

_FAULT = "fault.txt"
_RECORDING = "recording.txt"
_FAULT_HEADING = re.compile(r"(?:Fatal Python error|Windows fatal exception): (.+)")
_LABEL_START = "<kiln artifact"
_MARK = re.compile(rf" in {_LABEL_START} (\S+) (\S+) ([^\s>]+)")

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def label(entry_id: str, backend: str, region: str) -> str:
    return f"{_LABEL_START} {entry_id} {backend} {quote(region)}>"


def marked(function: Callable[[_In], _Out], label: str) -> Callable[[_In], _Out]:
    """The same, with a frame named `label` on the stack while it runs."""

    def call(argument: _In) -> _Out:
        return function(argument)

    call.__code__ = call.__code__.replace(co_name=label)
    return call


class CrashRecorder:
    def __init__(self, parent: Path) -> None:
        self._fault: int | None = None
        self._depth = 0
        self._scratch: Scratch | None = None
        with contextlib.suppress(OSError, ValueError):  # Rendering goes on without it.
            self._scratch = Scratch(parent)
            atexit.register(self._scratch.remove)
            self._fault = os.open(self._scratch.path / _FAULT, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def close(self) -> None:
        if self._fault is not None:
            os.close(self._fault)
            self._fault = None
        if self._scratch is not None:
            atexit.unregister(self._scratch.remove)
            self._scratch.remove()

    @contextlib.contextmanager
    def recording_graph(self, card: str) -> Iterator[None]:
        """Recordings are rare, and an abort in one may leave no stacks. So a file marks them while they last."""
        mark = self._scratch and self._scratch.path / _RECORDING
        with contextlib.suppress(OSError):
            if mark:
                mark.write_text(card, encoding="utf-8")
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                if mark:
                    mark.unlink()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """The process has one fault handler, so Kiln borrows it for a step at a time."""
        if self._fault is None or self._depth:
            yield
            return
        was_enabled = faulthandler.is_enabled()
        # The thread that faults may be one of a kernel's pool, which has no Python stack.
        faulthandler.enable(self._fault, all_threads=True)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            faulthandler.disable()
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                # Windows also reports exceptions that were handled.
                os.ftruncate(self._fault, 0)
                if was_enabled and sys.__stderr__ is not None:
                    faulthandler.enable(sys.__stderr__, all_threads=False)


def cards_that_died_recording(parent: Path) -> list[str]:
    """The card of each server that died while it recorded a CUDA graph. Ask before `fatal_artifacts`."""
    cards = []
    for folder in abandoned_scratch(parent):
        with contextlib.suppress(OSError, ValueError):
            cards.append((folder / _RECORDING).read_text(encoding="utf-8"))
    return cards


def fatal_artifacts(parent: Path) -> list[tuple[str, Failure, str]]:
    """For each server that died inside an artifact: the entry's id, the failure and the stacks. Tells each once."""
    found = []
    for folder in abandoned_scratch(parent):
        with contextlib.suppress(OSError, ValueError):
            if (folder / _RECORDING).exists():
                continue  # The recording is to blame, not the artifact that it had reached.
            stacks = (folder / _FAULT).read_text(encoding="utf-8", errors="replace")
            # Those before the last were handled.
            *_, fault = None, *_FAULT_HEADING.finditer(stacks)
            if fault and (mark := _MARK.search(stacks, fault.end())):
                entry_id, backend, region = map(unquote, mark.groups())
                cause = f"the server died inside it last time ({fault[1].strip()}), so the artifact is in quarantine"
                advice = "Choose another backend, or run `kiln retry` to build it anew."
                found.append((entry_id, Failure("crash", backend, region, "run", cause, advice), stacks))
    sweep_scratch(parent)
    return found


def is_from_artifact(error: BaseException) -> bool:
    """Whether it was raised while an artifact's program ran."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name.startswith(_LABEL_START) for frame, _ in frames)
