"""Renames, replaces, deletes and reads that wait for a file which another program has open for a moment.

Windows refuses them meanwhile, and virus scanners, indexers and Kiln's own readers all do that. Elsewhere these are
the plain calls.
"""

import errno
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

_T = TypeVar("_T")

PATIENCE_S = 2.0
# A reader only ever waits for a rename or a delete to finish.
_READER_PATIENCE_S = 0.5
_FIRST_PAUSE_S = 0.001
_LONGEST_PAUSE_S = 0.05
_SHARING_AND_LOCK_VIOLATION = (32, 33)

# A loaded DLL or a lack of rights can look the same and lasts, so no path is waited for in vain twice in a row.
_waited_in_vain: set[Path] = set()


def is_open_elsewhere(error: OSError) -> bool:
    """What deleting an open file raises. A loaded DLL and a lack of rights raise "access denied" instead."""
    return getattr(error, "winerror", None) in _SHARING_AND_LOCK_VIOLATION


def _is_denied(error: OSError) -> bool:
    """Windows says only "access denied" of an open target, and of a folder that holds an open file."""
    return sys.platform == "win32" and isinstance(error, PermissionError)


def retry(
    attempt: Callable[[], _T], path: Path, may_pass: Callable[[OSError], bool], patience_s: float = PATIENCE_S
) -> _T:
    """Repeat an attempt on `path` while it raises what `may_pass` accepts. The last error is raised."""
    deadline, pause_s = time.monotonic() + patience_s, _FIRST_PAUSE_S
    while True:
        try:
            result = attempt()
        except OSError as error:
            if not may_pass(error) or path in _waited_in_vain:
                raise
            if time.monotonic() > deadline:
                _waited_in_vain.add(path)
                raise
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
        else:
            _waited_in_vain.discard(path)
            return result


def rename(source: Path, target: Path) -> Path:
    return retry(lambda: source.rename(target), source, _is_denied)


def replace(source: Path, target: Path) -> None:
    retry(lambda: os.replace(source, target), source, _is_denied)


def unlink(path: Path, *, missing_ok: bool = False) -> None:
    retry(lambda: path.unlink(missing_ok), path, is_open_elsewhere)


def rmdir(path: Path) -> None:
    retry(path.rmdir, path, is_open_elsewhere)


def open_to_read(path: Path) -> BinaryIO:
    """A folder raises IsADirectoryError on Windows too."""

    def attempt() -> BinaryIO:
        try:
            return path.open("rb")
        except PermissionError as error:
            if os.path.isdir(path):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path)) from error
            raise

    return retry(attempt, path, _is_denied, _READER_PATIENCE_S)


def read_bytes(path: Path) -> bytes:
    with open_to_read(path) as file:
        return file.read()
