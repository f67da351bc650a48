"""Temporary folders that can be cleared away safely after their owner was killed."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .files import list_names, remove_tree
from .identity import TAG_PATTERN, Owner
from .presence import Presence, is_alive

_MARKER = re.compile(rf"(kiln-[0-9a-f]{{8}})\.({TAG_PATTERN})\.owner")
# More than a clock in the wrong time zone can be off by.
_FOREIGN_SILENCE_S = 48 * 3600


class Scratch:
    """A new, empty folder under `parent`. Raises OSError if it cannot be made.

    A marker beside the folder names its owner. The marker comes first and goes last, so that no kill leaves a folder
    without one.
    """

    def __init__(self, parent: Path) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        self.path = parent.absolute() / f"kiln-{os.urandom(4).hex()}"
        self._presence = Presence(self.path.with_name(f"{self.path.name}.{Owner.current().tag}.owner"))
        try:
            self.path.mkdir()
        except BaseException:
            self._presence.stop()
            remove_tree(self._presence.path)
            raise
        self._presence.start_heartbeat()

    def __enter__(self) -> Scratch:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def remove(self) -> None:
        """Never raises. What cannot be deleted now, such as a loaded DLL, is left for a later sweep."""
        gone = remove_tree(self.path)
        self._presence.stop()
        if gone:
            remove_tree(self._presence.path)


def abandoned_scratch(parent: Path) -> list[Path]:
    """The scratch folders under `parent` whose owners are dead."""
    return [folder for folder, _ in _abandoned(parent) if os.path.isdir(folder) and not os.path.islink(folder)]


def sweep_scratch(parent: Path) -> None:
    """Delete the scratch folders under `parent` whose owners are dead."""
    for folder, marker in _abandoned(parent):
        if remove_tree(folder):
            remove_tree(marker)


def _abandoned(parent: Path) -> Iterator[tuple[Path, Path]]:
    for name in list_names(parent):
        if match := _MARKER.fullmatch(name):
            marker = parent / name
            alive = is_alive(Owner.from_tag(match[2]), marker)
            if alive is False or (alive is None and _is_long_silent(marker)):
                yield parent / match[1], marker


def _is_long_silent(marker: Path) -> bool:
    with suppress(OSError):
        return time.time() - marker.stat().st_mtime > _FOREIGN_SILENCE_S
    return False
