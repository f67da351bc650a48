"""macOS: orphans go to launchd, so they are found by their session or by an inherited variable."""

from contextlib import suppress

import psutil

from . import keeper
from .posix import PosixTree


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
