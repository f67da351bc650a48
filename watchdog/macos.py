"""macOS: orphans go to launchd, so they are found by their session or by an inherited variable."""

import sys
from contextlib import suppress

import psutil

assert sys.platform != "win32"  # Before the imports, which a type check for Windows must not follow.

from . import keeper  # noqa: E402
from .posix import PosixTree  # noqa: E402


class MacTree(PosixTree):
    def members(self) -> list[psutil.Process]:
        return list(dict.fromkeys(super().members() + keeper.marked_processes(self.pid, self._marker)))

    def memory_bytes(self, members: list[psutil.Process], cap: int) -> int:
        # Only root may ask which pages are shared, so this counts them once for each process.
        total = 0
        for process in members:
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total
