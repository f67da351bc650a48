"""Names for this machine and this process that another process can check."""

from __future__ import annotations

import os
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from .records import short_digest

TAG_PATTERN = r"[0-9a-f]{8}-[0-9a-f]{8}-[0-9a-f]{8}-[0-9a-f]{1,8}-[0-9a-f]{6}"


@cache
def machine_id() -> str:
    """Eight hex digits that stay the same across restarts and reveal nothing about the machine."""
    return short_digest(["kiln", _installation()], 8)


@dataclass(frozen=True)
class Owner:
    """A process. Containers on one host share a `kernel`, and a pid means something only within its `pid_space`."""

    machine: str
    kernel: str
    pid_space: str
    pid: int
    birth: str

    @staticmethod
    def current() -> Owner:
        kernel = short_digest(_read("/proc/sys/kernel/random/boot_id") or machine_id(), 8)
        namespace = ""
        with suppress(OSError):
            namespace = os.readlink("/proc/self/ns/pid")
        # Machines that were restored from one snapshot share even their boot id.
        pid_space = short_digest([machine_id(), kernel, namespace], 8)
        return Owner(machine_id(), kernel, pid_space, os.getpid(), birth_of(os.getpid()) or "000000")

    @staticmethod
    def from_tag(tag: str) -> Owner:
        machine, kernel, pid_space, pid, birth = tag.split("-")
        return Owner(machine, kernel, pid_space, int(pid, 16), birth)

    @property
    def tag(self) -> str:
        return f"{self.machine}-{self.kernel}-{self.pid_space}-{self.pid:x}-{self.birth}"


def birth_of(pid: int) -> str | None:
    """A digest of a process's start time, which tells it from a later one with its pid. None if none is visible."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if sys.platform == "linux":
            # Ticks since boot. psutil's figure moves when the clock is set.
            return short_digest(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode(), 6)
        return short_digest(round(process.create_time(), 2), 6)
    except (OSError, OverflowError, IndexError, psutil.Error):
        return None


def _installation() -> list[str]:
    """The host name is included where system images are cloned along with their id."""
    if sys.platform == "win32":
        import winreg

        access = winreg.KEY_READ | winreg.KEY_WOW64_64KEY
        with (
            suppress(OSError),
            winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"SOFTWARE\Microsoft\Cryptography", 0, access) as key,
        ):
            return [os.environ.get("COMPUTERNAME", ""), str(winreg.QueryValueEx(key, "MachineGuid")[0])]
    elif sys.platform == "darwin":
        import ctypes

        # A Mac's host name changes with its network.
        uuid, timeout = ctypes.create_string_buffer(16), (ctypes.c_long * 2)(1, 0)
        if ctypes.CDLL(None).gethostuuid(uuid, timeout) == 0:
            return [uuid.raw.hex()]
    return [platform.node(), _read("/etc/machine-id") or _read("/var/lib/dbus/machine-id")]


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="ascii", errors="replace").strip()
    except OSError:
        return ""
