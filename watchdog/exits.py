"""Reads the cause of a process's end from its exit code and its last words."""

import re
import signal
import sys

_WINDOWS_STATUSES = {
    0x40000015: "fatal application exit",
    0x80000003: "breakpoint",
    0xC0000005: "access violation",
    0xC0000006: "in-page error",
    0xC0000017: "out of memory",
    0xC000001D: "illegal instruction",
    0xC000007B: "invalid executable or DLL",
    0xC000007F: "disk full",
    0xC000008E: "floating-point division by zero",
    0xC0000094: "integer division by zero",
    0xC0000096: "privileged instruction",
    0xC00000FD: "stack overflow",
    0xC000012D: "out of virtual memory",
    0xC0000135: "DLL not found",
    0xC0000139: "DLL entry point not found",
    0xC000013A: "ended by Ctrl+C",
    0xC0000142: "DLL initialisation failed",
    0xC0000374: "heap corruption",
    0xC0000409: "abort or stack buffer overrun",
    0xC0000417: "invalid C runtime parameter",
    0xE06D7363: "unhandled C++ exception",
}
_WINDOWS_OUT_OF_MEMORY = (0xC0000017, 0xC000012D)
_WINDOWS_DISK_FULL = 0xC000007F
# What the C runtime exits with after abort() or a fatal signal, where it does not fail fast.
_WINDOWS_ABORT = 3

_SIGNAL_MEANINGS = {
    "SIGABRT": "abort",
    "SIGBUS": "bus error",
    "SIGFPE": "arithmetic error",
    "SIGHUP": "hang-up",
    "SIGILL": "illegal instruction",
    "SIGINT": "interrupt",
    "SIGKILL": "kill from outside",
    "SIGPIPE": "broken pipe",
    "SIGSEGV": "segmentation fault",
    "SIGTERM": "termination from outside",
    "SIGTRAP": "trap",
    "SIGXCPU": "CPU time limit",
    "SIGXFSZ": "file size limit",
}
_HIGHEST_SIGNAL = 64

_FULL_DISK = re.compile(
    r"no space left on device|disk quota exceeded|not enough space on the disk|\[Errno 28\]|\[WinError 112\]|LNK1180",
    re.IGNORECASE,
)


def describe_exit(code: int) -> str | None:
    """Name the signal or Windows status behind an exit code. None for an ordinary code."""
    if -_HIGHEST_SIGNAL <= code < 0:
        try:
            name = signal.Signals(-code).name
        except ValueError:
            return f"signal {-code}"
        return f"{_SIGNAL_MEANINGS[name]} ({name})" if name in _SIGNAL_MEANINGS else name
    if sys.platform == "win32" and code == _WINDOWS_ABORT:
        return f"abort (exit code {code})"
    status = code & 0xFFFFFFFF
    if status in _WINDOWS_STATUSES:
        return f"{_WINDOWS_STATUSES[status]} (0x{status:08X})"
    if status >> 28 == 0xC:
        return f"Windows status 0x{status:08X}"
    return None


def is_out_of_memory_status(code: int) -> bool:
    return code & 0xFFFFFFFF in _WINDOWS_OUT_OF_MEMORY


def is_full_disk_status(code: int) -> bool:
    return code & 0xFFFFFFFF == _WINDOWS_DISK_FULL


def reports_full_disk(text: str) -> bool:
    """Whether a tool's output or an error message says that a disk or a quota is full."""
    return _FULL_DISK.search(text) is not None
