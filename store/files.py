"""File operations that carry on where the standard library's would raise."""

import os
import stat
from contextlib import suppress
from pathlib import Path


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
                level.unlink()
    folder.mkdir(parents=True, exist_ok=True)


def remove_tree(path: Path) -> bool:
    """Delete a file or a folder, read-only ones too, following no link. Returns whether it is gone."""
    with suppress(OSError):
        status = path.lstat()
        is_junction = getattr(status, "st_reparse_tag", 0) == 0xA0000003
        if stat.S_ISDIR(status.st_mode) and not is_junction:
            if status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
                path.chmod(status.st_mode | stat.S_IRWXU)
            for name in list_names(path):
                remove_tree(path / name)
            path.rmdir()
        else:
            # Only on Windows does a file's own mode stand in the way.
            if os.name == "nt" and stat.S_ISREG(status.st_mode):
                path.chmod(stat.S_IWRITE)
            path.unlink()
    return not os.path.lexists(path)
