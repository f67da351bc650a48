"""Linux: the keeper adopts orphans, so ancestry finds the whole tree, and /proc tells the rest."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil

assert sys.platform == "linux"  # Before the imports, which a type check for Windows must not follow.

from . import cgroup  # noqa: E402
from .posix import PosixTree  # noqa: E402


class LinuxTree(PosixTree):
    def memory_bytes(self, members: list[psutil.Process], cap: int) -> int:
        resident = {}
        private = largest_shared = 0
        for process in members:
            with suppress(psutil.Error):
                info = process.memory_info()
                resident[process] = info.rss
                private += info.rss - info.shared
                largest_shared = max(largest_shared, info.shared)
        if sum(resident.values()) <= cap:
            return private + largest_shared
        # Forks share pages that the figures above count for each. The exact share takes a walk of the page tables.
        return sum(_proportional_bytes(process, rss) for process, rss in resident.items())

    def wants_cpu(self, members: list[psutil.Process]) -> bool:
        for process in members:
            with suppress(OSError):
                for thread in Path(f"/proc/{process.pid}/task").iterdir():
                    if (thread / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R"):
                        return True
        return False

    def oom_kills(self) -> int:
        in_group = cgroup.oom_kills()
        return cgroup.read_counters(Path("/proc/vmstat")).get("oom_kill", 0) if in_group is None else in_group


def _proportional_bytes(process: psutil.Process, resident: int) -> int:
    try:
        return int(process.memory_full_info().pss)
    except psutil.AccessDenied:
        return resident
    except psutil.Error:
        return 0
