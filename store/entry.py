"""One published folder: its files, and the manifest that vouches for them."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from ..system import patient_files
from .files import remove_tree
from .key import Key
from .records import MISSING, DamageError, read_record, write_record

_MANIFEST = "manifest.json"
_FILES = "f"
_CHUNK_BYTES = 1024 * 1024


@dataclass(frozen=True)
class Entry:
    """A published artifact. Each publish has a new `id`, and the files under `path` never change."""

    key: Key
    variant: str
    id: str
    path: Path
    meta: dict[str, Any] = field(compare=False)

    def seems_present(self) -> bool:
        """One look, which misses most damage, but not a manifest that is gone or cut to nothing."""
        return bool(manifest_bytes(self.path.parent))


@dataclass(frozen=True)
class Listed:
    """An entry as its manifest describes it. Its files have not been checked."""

    entry: Entry
    size_bytes: int
    last_used: float
    """Seconds since the epoch."""


@dataclass(frozen=True)
class Manifest:
    folder: Path
    entry: Entry
    generation: int
    published_ns: int
    files: dict[str, dict[str, Any]]

    @staticmethod
    def read(folder: Path) -> Manifest:
        """Raises DamageError, or OSError if it cannot be read for now."""
        record = read_record(folder / _MANIFEST)
        try:
            if record["id"] != folder.name:
                raise DamageError(f"{folder} holds the manifest of another entry")
            entry = Entry(Key(record["key"]), record["variant"], record["id"], folder / _FILES, record["meta"])
            return Manifest(folder, entry, record["generation"], record["published_ns"], record["files"])
        except (KeyError, TypeError) as error:
            raise DamageError(f"{folder} has an incomplete manifest") from error

    @property
    def rank(self) -> tuple[int, str]:
        """Of two entries for one variant the higher counts. No clock is involved, so all hosts agree."""
        return self.generation, self.entry.id

    def verify(self) -> None:
        """Raises DamageError, or OSError if the files cannot be read for now."""
        if not stat.S_ISDIR(_status(self.entry.path).st_mode):
            raise DamageError(f"{self.entry.path} is not a folder")
        for name, expected in self.files.items():
            path = self.entry.path / name
            status = _status(path)
            if not stat.S_ISREG(status.st_mode) or status.st_size != expected["size"]:
                raise DamageError(f"{path} has the wrong size")
            with patient_files.open_to_read(path) as file:
                if _checksum(file) != expected["sha256"]:
                    raise DamageError(f"{path} fails its checksum")

    def size_bytes(self) -> int:
        with suppress(OSError):
            return (self.folder / _MANIFEST).stat().st_size + sum(int(file["size"]) for file in self.files.values())
        return 0

    def last_used_ns(self) -> int:
        with suppress(OSError):
            return (self.folder / _MANIFEST).stat().st_mtime_ns
        return 0

    def mark_used(self) -> None:
        # With no time given, a file server stamps its own, and a user needs only the right to write.
        with suppress(OSError):
            os.utime(self.folder / _MANIFEST)


def assemble(
    workspace: Path, key: Key, variant: str, source: Path, meta: Mapping[str, Any], generation: int
) -> Manifest:
    """Build a complete entry in `workspace`, ready to be renamed into the cache."""
    folder = workspace / f"{key.digest}-{os.urandom(4).hex()}"
    folder.mkdir()
    record = {
        "id": folder.name,
        "key": dict(key.parts),
        "variant": variant,
        "generation": generation,
        "files": _copy_tree(source, folder / _FILES, prefix=""),
        "published_ns": time.time_ns(),
        "meta": dict(meta),
    }
    write_record(folder / _MANIFEST, record)
    return Manifest.read(folder)


def manifest_bytes(folder: Path) -> int | None:
    """None if it has none."""
    with suppress(OSError):
        return (folder / _MANIFEST).stat().st_size
    return None


def relocated(entry: Entry, folder: Path) -> Entry:
    return Entry(entry.key, entry.variant, entry.id, folder / _FILES, entry.meta)


def discard(folder: Path) -> bool:
    """The manifest goes first: from then on the entry is a miss, even if a file in use cannot be deleted."""
    with suppress(OSError):
        patient_files.unlink(folder / _MANIFEST)
    # Making a folder writable again would defeat an owner who protected the cache.
    return os.access(folder.parent, os.W_OK) and remove_tree(folder)


def _copy_tree(source: Path, target: Path, prefix: str) -> dict[str, dict[str, Any]]:
    """Links are followed, so that an entry depends on nothing outside itself."""
    target.mkdir()
    files = {}
    for path in sorted(source.iterdir()):
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            files.update(_copy_tree(path, target / path.name, f"{prefix}{path.name}/"))
        elif stat.S_ISREG(mode):
            files[prefix + path.name] = _copy_file(path, target / path.name, executable=bool(mode & stat.S_IXUSR))
        else:
            raise OSError(f"{path} is neither a file nor a folder")
    return files


def _copy_file(source: Path, target: Path, *, executable: bool) -> dict[str, Any]:
    mode = 0o777 if executable else 0o666
    with source.open("rb") as reader, open(target, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as copy:
        checksum = _checksum(reader, copy_to=copy)
        copy.flush()
        os.fsync(copy.fileno())
        return {"size": copy.tell(), "sha256": checksum}


def _checksum(file: BinaryIO, copy_to: BinaryIO | None = None) -> str:
    digest = hashlib.sha256()
    while chunk := file.read(_CHUNK_BYTES):
        digest.update(chunk)
        if copy_to is not None:
            copy_to.write(chunk)
    return digest.hexdigest()


def _status(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except MISSING as error:
        raise DamageError(f"{path} is missing") from error
