"""Small records beside the artifacts, such as remembered failures and timings."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..system import patient_files
from .files import list_names, remove_tree
from .records import DamageError, read_record, short_digest, write_record


class Notes:
    """The notes of one kind in one folder. Files are named by digest, so that any text can be a kind or a name."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder = folder
        self._kind = kind
        self._prefix = f"{short_digest(kind, 8)}-"

    def write(self, name: str, data: dict[str, Any], workspace: Path) -> None:
        draft, path = workspace / "note", self._path(name)
        write_record(draft, {"kind": self._kind, "name": name, "data": data})
        if path.is_dir():
            remove_tree(path)
        patient_files.replace(draft, path)

    def read(self, name: str) -> dict[str, Any] | None:
        return self._load(self._path(name)).get(name)

    def delete(self, name: str) -> None:
        remove_tree(self._path(name))

    def mark_used(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self._path(name))

    def delete_unused_since(self, time_ns: float) -> None:
        for file_name in list_names(self.folder):
            with suppress(OSError):
                if file_name.startswith(self._prefix) and (self.folder / file_name).lstat().st_mtime_ns <= time_ns:
                    remove_tree(self.folder / file_name)

    def all(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for file_name in list_names(self.folder):
            if file_name.startswith(self._prefix):
                found.update(self._load(self.folder / file_name))
        return found

    def _load(self, path: Path) -> dict[str, dict[str, Any]]:
        """The note under its name, or nothing. A damaged one stays until overwritten: deleting would race a writer."""
        try:
            record = read_record(path)
        except (DamageError, OSError):
            return {}
        if record.get("kind") != self._kind or path != self._path(record.get("name", "")):
            return {}
        return {record["name"]: record["data"]}

    def _path(self, name: str) -> Path:
        return self.folder / f"{self._prefix}{short_digest(name, 16)}.json"
