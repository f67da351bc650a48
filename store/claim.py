"""Build locks that work across hosts, on nothing more than an atomic rename.

A lock is a folder that holds its holder's presence file. It is taken by renaming a prepared folder into place, which
fails while another is there and not empty. It is broken by deleting the dead holder's file by its unique name, so a
slow breaker can never break the lock of a quicker one.
"""

from __future__ import annotations

import errno
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from ..system import patient_files
from .files import list_names, remove_tree
from .identity import TAG_PATTERN, Owner
from .presence import Presence, is_alive

_HOLDER = re.compile(rf"({TAG_PATTERN})\.[0-9a-f]{{8}}")
_BEATS_PER_TIMEOUT = 12


class Claim:
    """The right to build a key."""

    def __init__(self, presence: Presence | None) -> None:
        self._presence = presence

    def __enter__(self) -> Claim:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def held(self) -> bool:
        """False after release, after a takeover, and where the cache could not record the claim."""
        presence = self._presence
        return presence is not None and os.path.exists(presence.path)

    def release(self) -> None:
        presence, self._presence = self._presence, None
        if presence is not None:
            presence.stop()
            with suppress(OSError):
                patient_files.unlink(presence.path)
                patient_files.rmdir(presence.path.parent)


class Locks:
    def __init__(self, folder: Path, timeout_s: float) -> None:
        self.folder = folder
        self._timeout_s = timeout_s
        # For each lock: the last heartbeats seen, and since when by this process's clock. No other clock is trusted.
        self._sightings: dict[str, tuple[list[tuple[str, bytes]], float]] = {}

    def is_taken(self, name: str) -> bool:
        """Whether a living process holds the lock. A dead or silent holder is put out."""
        lock = self.folder / name
        holders = _holders(lock)
        if not self._is_abandoned(name, holders):
            return True
        # A silent holder that this user cannot delete must not be waited for all over again.
        if all(map(remove_tree, holders)):
            self._sightings.pop(name, None)
        with suppress(OSError):
            if lock.is_file():
                patient_files.unlink(lock)
            else:
                patient_files.rmdir(lock)
        return False

    def take(self, name: str, workspace: Path) -> Claim | None:
        """None if another process was quicker. `workspace` is an empty folder on the same file system."""
        lock, prepared = self.folder / name, workspace / "lock"
        prepared.mkdir()
        presence = Presence(prepared / f"{Owner.current().tag}.{os.urandom(4).hex()}")
        try:
            patient_files.rename(prepared, lock)
        except OSError as error:
            presence.stop()
            if self.is_taken(name):
                return None
            # Either the winner has released it already, or a dead holder's file cannot be deleted by this user.
            holders = _holders(lock)
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY) or (holders and self._is_abandoned(name, holders)):
                raise
            try:
                patient_files.rmdir(lock)
            except PermissionError:  # Windows renames onto no folder, so an empty one that stays would block for good.
                raise
            except OSError:
                pass
            return None
        presence.path = lock / presence.path.name
        presence.start_heartbeat(self._timeout_s / _BEATS_PER_TIMEOUT)
        return Claim(presence)

    def sweep(self) -> None:
        for name in list_names(self.folder):
            self.is_taken(name)

    def _is_abandoned(self, name: str, holders: list[Path]) -> bool:
        return all(map(_is_dead, holders)) or self._has_gone_silent(name, holders)

    def _has_gone_silent(self, name: str, holders: list[Path]) -> bool:
        beats, now = [(holder.name, _heartbeat(holder)) for holder in holders], time.monotonic()
        last_beats, since = self._sightings.get(name, (None, now))
        if beats != last_beats:
            self._sightings[name] = beats, now
            return False
        return now - since > self._timeout_s


def _is_dead(holder: Path) -> bool:
    match = _HOLDER.fullmatch(holder.name)
    return match is None or is_alive(Owner.from_tag(match[1]), holder) is False


def _holders(lock: Path) -> list[Path]:
    return [lock / holder for holder in list_names(lock)]


def _heartbeat(holder: Path) -> bytes:
    try:
        return holder.read_bytes()
    except OSError:
        return b""
