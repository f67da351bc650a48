"""File operations that carry on where the standard library's would raise."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from ..system import patient_files


def list_names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def make_folder(folder: Path, *, owned_from: Path) -> None:
    """Create `folder`, first deleting any file that stands in the place of it or of a parent up to `owned_from`."""
    for level in (folder, *folder.parents):
        if level.is_relative_to(owned_from) and level.is_file():
            with suppress(OSError):
                patient_files.unlink(level)
    folder.mkdir(parents=True, exist_ok=True)


def remove_tree(path: Path) -> bool:
    """Delete a file or a folder, read-only ones too, following no link. Returns whether it is gone."""
    with suppress(OSError):
        patient_files.retry(lambda: _remove(path), path, _may_pass)
    return not os.path.lexists(path)


def _remove(path: Path) -> None:
    """Delete all that can be deleted now, and then raise why the rest could not."""
    status = path.lstat()
    is_junction = getattr(status, "st_reparse_tag", 0) == 0xA0000003
    if not stat.S_ISDIR(status.st_mode) or is_junction:
        # Only on Windows does a file's own mode stand in the way.
        if os.name == "nt" and stat.S_ISREG(status.st_mode):
            path.chmod(stat.S_IWRITE)
        path.unlink()
        return
    if status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
        path.chmod(status.st_mode | stat.S_IRWXU)
    errors = []
    for name in list_names(path):
        try:
            _remove(path / name)
        except FileNotFoundError:
            continue
        except OSError as error:
            errors.append(error)
    if errors:
        raise max(errors, key=_may_pass)
    path.rmdir()


def _may_pass(error: OSError) -> bool:
    # On Windows a deleted file can stay in its folder until its last reader closes it.
    return patient_files.is_open_elsewhere(error) or (os.name == "nt" and error.errno == errno.ENOTEMPTY)
