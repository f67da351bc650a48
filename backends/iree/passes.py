"""Follows the trace that MLIR writes with `--profile-actions-to`, to tell which pass is running."""

import re

_EVENT = re.compile(
    rb'"pass-execution", "cat": "PERF", "ph": "[BE]", "pid": \d+, "tid": (\d+)'
    rb"(?:[^`\n]*`pass-execution` running `([^`]+)`)?"
)
_SCHEDULERS = ("OpToOpPassAdaptor", "OpPipelineAdaptorPass")
"""Not passes of their own: they hand nested passes to threads."""


class PassTracker:
    def __init__(self) -> None:
        self._open: list[tuple[bytes, str]] = []
        """The thread and name of each pass that has begun and not ended, oldest first."""
        self._unfinished_line = b""
        self._threads: set[bytes] = set()
        self.latest: str | None = None
        """The last pass that began. A single thread begins no other after one has failed."""

    def feed(self, trace: bytes) -> None:
        text = self._unfinished_line + trace
        # The newline comes with the next event, which a hung compiler never writes.
        end = len(text) if text.endswith(b"}") else text.rfind(b"\n") + 1
        self._unfinished_line = text[end:]
        for thread, name in _EVENT.findall(text, 0, end):
            if name:
                self._open.append((thread, name.decode(errors="replace").rpartition("::")[2]))
                self._threads.add(thread)
                self.latest = self.running
            elif own := [index for index, (owner, _) in enumerate(self._open) if owner == thread]:
                del self._open[own[-1]]

    @property
    def running(self) -> str | None:
        """The youngest open pass. In a hang, the other threads finish and leave the one that is stuck."""
        return next((name for _, name in reversed(self._open) if name not in _SCHEDULERS), None)

    @property
    def used_threads(self) -> bool:
        return len(self._threads) > 1

    @property
    def is_parallel(self) -> bool:
        """Whether several threads are inside passes, so that a crash could belong to any of them."""
        return len({thread for thread, _ in self._open}) > 1
