"""Lets the next start tell whether the server died inside an artifact.

While an artifact runs, its name stands in a mapped file, and the fault handler writes to a second one. Only both
together count: a shutdown or an outside kill leaves no fault, and a crash elsewhere leaves no name.
"""

import atexit
import contextlib
import faulthandler
import mmap
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from ...store import Scratch, abandoned_scratch, sweep_scratch
from ..failure import Failure

_RUNNING, _FAULT = "running", "fault.txt"
_LABEL_BYTES = 256
_FAULT_HEADING = re.compile(r"(?:Fatal Python error|Windows fatal exception): (.+)")
NOTHING = bytes(_LABEL_BYTES)


def label(entry_id: str, backend: str, region: str) -> bytes:
    return f"{entry_id} {backend} {region}".encode()[:_LABEL_BYTES].ljust(_LABEL_BYTES, b"\0")


class CrashRecorder:
    def __init__(self, parent: Path) -> None:
        self.running: mmap.mmap | bytearray = bytearray(NOTHING)
        """Assign a label to `running[:]`. That costs no system call, and outlives the process."""
        self._fault: int | None = None
        self._depth = 0
        self._scratch: Scratch | None = None
        with contextlib.suppress(OSError, ValueError):  # Rendering goes on without it.
            self._scratch = Scratch(parent)
            atexit.register(self._scratch.remove)
            with (self._scratch.path / _RUNNING).open("w+b") as file:
                file.write(NOTHING)
                file.flush()
                self.running = mmap.mmap(file.fileno(), _LABEL_BYTES)
            self._fault = os.open(self._scratch.path / _FAULT, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def close(self) -> None:
        running, self.running = self.running, bytearray(NOTHING)
        if isinstance(running, mmap.mmap):
            running.close()
        if self._fault is not None:
            os.close(self._fault)
            self._fault = None
        if self._scratch is not None:
            atexit.unregister(self._scratch.remove)
            self._scratch.remove()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """The process has one fault handler, so Kiln borrows it for a step at a time."""
        if self._fault is None or self._depth:
            yield
            return
        was_enabled = faulthandler.is_enabled()
        faulthandler.enable(self._fault, all_threads=False)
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


def fatal_artifacts(parent: Path) -> list[tuple[str, Failure, str]]:
    """For each server that died inside an artifact: the entry's id, the failure and the stacks. Tells each once."""
    found = []
    for folder in abandoned_scratch(parent):
        with contextlib.suppress(OSError, ValueError):
            entry_id, backend, region = (folder / _RUNNING).read_bytes().rstrip(b"\0").decode().split(" ")
            stacks = (folder / _FAULT).read_text(encoding="utf-8", errors="replace")
            if fault := _FAULT_HEADING.search(stacks):
                cause = f"the server died inside it last time ({fault[1].strip()}), so the artifact is in quarantine"
                advice = "Choose another backend, or run `kiln retry` to build it anew."
                found.append((entry_id, Failure("crash", backend, region, "run", cause, advice), stacks))
    sweep_scratch(parent)
    return found
