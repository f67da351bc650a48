"""Explains a command that ended by itself, or never started."""

import errno
import shutil
from pathlib import Path

from .exits import describe_exit, is_full_disk_status, is_out_of_memory_status, reports_full_disk
from .log import Log
from .outcome import OutcomeKind, Usage, format_bytes, format_seconds

_KILLED = -9
_LAST_WORDS = 8000
_FULL_DISK_BYTES = 64 * 1024


def explain_exit(code: int, log: Log, usage: Usage, *, oom_killer_ran: bool) -> tuple[OutcomeKind, str]:
    after = f"after {format_seconds(usage.elapsed_s)}"
    if code == 0:
        return "done", f"The process finished {after}."
    crash = describe_exit(code)
    last_words = log.text()[-_LAST_WORDS:]
    # A compiler driver outlives the helper that the system killed, says so, and exits with an ordinary code.
    killed = code == _KILLED or (crash is None and "killed" in last_words.lower())
    if (oom_killer_ran and killed) or is_out_of_memory_status(code):
        peak = format_bytes(usage.peak_memory_bytes)
        return "memory", f"The system ran out of memory and ended the process {after}, at {peak} or more."
    # On a full disk the message about it may not have reached the log.
    if is_full_disk_status(code) or reports_full_disk(last_words) or _is_full(log.path.parent):
        return "disk", f"The process ran out of disk space and ended with {crash or f'exit code {code}'} {after}."
    if crash:
        return "crash", f"The process crashed {after}: {crash}."
    return "error", f"The process ended with exit code {code} {after}."


def explain_failed_start(program: str, error: OSError | ValueError) -> tuple[OutcomeKind, str]:
    if not isinstance(error, OSError):
        return "unavailable", f"{program} could not be started: {error}."
    culprit = f" ({error.filename})" if error.filename and error.filename != program else ""
    detail = f"{program} could not be started: {str(error.strerror or error).rstrip('.')}{culprit}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "disk", detail
    return "memory" if error.errno == errno.ENOMEM else "unavailable", detail


def _is_full(folder: Path) -> bool:
    try:
        space = shutil.disk_usage(folder)
    except OSError:
        return False
    return space.total > 0 and space.free < _FULL_DISK_BYTES  # Some virtual file systems report no size at all.
