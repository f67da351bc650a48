"""A file that shows other processes, on any host, that its owner is alive.

There are three signs, from the most to the least local. The file's name holds the owner's pid. The owner keeps the file
locked, which other containers on the host can see. And the owner rewrites it every few seconds.
"""

import itertools
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

from ..system import patient_files
from .identity import Owner, birth_of

if sys.platform != "win32":
    import fcntl

_HEARTBEAT_S = 5.0
_LOCKED, _UNLOCKED = b"L", b"U"


class Presence:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._stopped = threading.Event()
        self._heart: threading.Thread | None = None
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            # Marked only once it is locked, so that nobody takes the moment in between for a death.
            locked = _try_lock(descriptor, shared=False) is True
            os.write(descriptor, _LOCKED if locked else _UNLOCKED)
        except BaseException:
            os.close(descriptor)
            with suppress(OSError):
                patient_files.unlink(path)
            raise
        if locked:
            self._descriptor = descriptor
        else:  # Windows cannot rename a folder that holds an open file.
            os.close(descriptor)

    def start_heartbeat(self, interval_s: float = _HEARTBEAT_S) -> None:
        self._heart = threading.Thread(target=self._beat, args=(interval_s,), name="kiln-heartbeat", daemon=True)
        self._heart.start()

    def stop(self) -> None:
        """Give no more signs. The file stays."""
        self._stopped.set()
        if self._heart is not None:
            self._heart.join()
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _beat(self, interval_s: float) -> None:
        for count in itertools.count():
            if self._stopped.wait(interval_s):
                return
            # Network file systems publish a write at close. "r+" never brings back a file that was taken away.
            with suppress(OSError), self.path.open("r+b") as file:
                file.seek(len(_LOCKED))
                file.write(b"%d" % count)


def is_alive(owner: Owner, path: Path) -> bool | None:
    """Whether the owner of the presence file lives. None if only its heartbeat can tell."""
    observer = Owner.current()
    if owner.pid_space == observer.pid_space:
        # The lock speaks for a process that is hidden from this user, or whose start time moved with the clock.
        return birth_of(owner.pid) == owner.birth or _is_locked(path) is True
    if owner.kernel == observer.kernel or owner.machine == observer.machine:
        return _is_locked(path)
    return None


def _is_locked(path: Path) -> bool | None:
    try:
        with path.open("rb") as file:
            if file.read(len(_LOCKED)) != _LOCKED:
                return None
            acquired = _try_lock(file.fileno(), shared=True)
    except OSError:
        return None
    return None if acquired is None else not acquired


def _try_lock(descriptor: int, *, shared: bool) -> bool | None:
    """None where the system or the file system has no such locks."""
    if sys.platform != "win32":
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            return None
        return True
    return None
