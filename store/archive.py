"""Carries entries from one cache to another in a zip file: an index, and a numbered folder for each entry."""

import hashlib
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..system import patient_files
from .entry import Entry, Manifest
from .errors import ArchiveError
from .key import Key
from .records import DamageError, short_digest

ARCHIVE_FORMAT = 1
INDEX = "kiln-cache.json"
_LARGEST_INDEX_BYTES = 1 << 28
_CHUNK_BYTES = 1 << 20
# What Windows would read as a drive, a folder, a stream or a device is refused everywhere.
_UNSAFE_PART = re.compile(r'|.*[. ]|.*[\x00-\x1f\\:*?"<>|].*|(con|prn|aux|nul|com\d|lpt\d)(\..*)?', re.I | re.S)
# zipfile reports a missing member, a password and an unknown compression with the last three.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, NotImplementedError)


@dataclass(frozen=True)
class Packed:
    """An entry of an archive. `notes` is whatever the writer attached to it."""

    key: Key
    variant: str
    meta: dict[str, Any]
    notes: dict[str, Any]
    files: dict[str, dict[str, Any]]
    path: Path

    def is_same_as(self, manifest: Manifest) -> bool:
        entry = manifest.entry
        return (entry.key, entry.variant, entry.meta, manifest.files) == (self.key, self.variant, self.meta, self.files)


def record_checksum(record: Mapping[str, Any]) -> str:
    return short_digest({name: value for name, value in record.items() if name != "sha256"}, 64)


def write_archive(path: Path, entries: Iterable[tuple[Entry, Mapping[str, Any]]]) -> list[Entry]:
    """Pack each entry with its notes, and return those that were intact. The file appears whole or not at all."""
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.part")
    packed: list[Entry] = []
    index = []
    try:
        with zipfile.ZipFile(draft, "x", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for entry, notes in entries:
                try:
                    manifest = Manifest.read(entry.path.parent)
                    manifest.verify()
                except DamageError:
                    continue
                for name in manifest.files:
                    archive.write(entry.path / name, f"{len(packed)}/{name}")
                record: dict[str, Any] = {"key": dict(entry.key.parts), "variant": entry.variant, "meta": entry.meta}
                record.update(notes=dict(notes), files=manifest.files)
                index.append({**record, "sha256": record_checksum(record)})
                packed.append(entry)
            archive.writestr(INDEX, json.dumps({"format": ARCHIVE_FORMAT, "entries": index}))
        patient_files.replace(draft, path)
    finally:
        patient_files.unlink(draft, missing_ok=True)
    return packed


def unpack_archive(path: Path, folder: Path, max_bytes: int) -> list[Packed]:
    """Check everything and unpack it into the empty `folder`. Raises ArchiveError, or OSError."""
    try:
        archive = zipfile.ZipFile(path)
    except (*_ZIP_ERRORS, ValueError) as error:
        raise ArchiveError("it is not a zip file, or only a part of one") from error
    with archive:
        try:
            entries = _read_index(archive, folder)
            size = sum(file["size"] for entry in entries for file in entry.files.values())
            if size > max_bytes:
                raise ArchiveError(f"it unpacks to {size:,} bytes, and the limit is {max_bytes:,}", too_large=True)
            for entry in entries:
                entry.path.mkdir()
                for name, expected in entry.files.items():
                    _extract(archive, f"{entry.path.name}/{name}", entry.path / name, expected)
        except _ZIP_ERRORS as error:
            raise ArchiveError(f"it is damaged ({str(error).strip(chr(34))})") from error
    return entries


def _read_index(archive: zipfile.ZipFile, folder: Path) -> list[Packed]:
    if INDEX not in archive.namelist():
        raise ArchiveError(f"it has no {INDEX} at its top, so it is no export of Kiln's cache")
    # zipfile counts back from the end of the file.
    if any(member.header_offset < 0 for member in archive.infolist()):
        raise ArchiveError("its beginning is missing, so it is only a part of a zip file")
    for name in archive.namelist():
        _check_name(name.removesuffix("/"))
    if archive.getinfo(INDEX).file_size > _LARGEST_INDEX_BYTES:
        raise ArchiveError(f"its {INDEX} is larger than {_LARGEST_INDEX_BYTES:,} bytes")
    try:
        with archive.open(INDEX) as file:
            index = json.loads(file.read(_LARGEST_INDEX_BYTES))
        if index["format"] != ARCHIVE_FORMAT:
            raise ArchiveError(f"it has format {index['format']!r}, and this Kiln reads {ARCHIVE_FORMAT}")
        return [_read_entry(record, folder / str(number)) for number, record in enumerate(index["entries"])]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ArchiveError(f"its {INDEX} is damaged ({type(error).__name__}: {error})") from error


def _read_entry(record: dict[str, Any], path: Path) -> Packed:
    for field, kind in {"variant": str, "meta": dict, "notes": dict}.items():
        if not isinstance(record[field], kind):
            raise TypeError(f'"{field}" of entry {path.name} is not a {kind.__name__}')
    for name, file in record["files"].items():
        _check_name(name)
        if not isinstance(file["size"], int) or file["size"] < 0 or not isinstance(file["sha256"], str):
            raise TypeError(f"{name} lacks a valid size or checksum")
    # The record holds the guards, which decide where the code may run.
    if record["sha256"] != record_checksum(record):
        raise ArchiveError(f"the record of entry {path.name} in it fails its checksum")
    return Packed(Key(record["key"]), record["variant"], record["meta"], record["notes"], record["files"], path)


def _check_name(name: str) -> None:
    if any(map(_UNSAFE_PART.fullmatch, name.split("/"))):
        raise ArchiveError(f"it holds the path {name!r}, which could lead out of the cache")


def _extract(archive: zipfile.ZipFile, name: str, target: Path, expected: dict[str, Any]) -> None:
    """Always a plain file, whatever the archive calls it, and never more bytes than the index has declared."""
    member = archive.getinfo(name)
    if member.file_size != expected["size"]:
        raise ArchiveError(f"{name} in it has the wrong size")
    target.parent.mkdir(parents=True, exist_ok=True)
    checksum = hashlib.sha256()
    with archive.open(member) as source, target.open("xb") as copy:
        while chunk := source.read(_CHUNK_BYTES):
            checksum.update(chunk)
            copy.write(chunk)
    if checksum.hexdigest() != expected["sha256"]:
        raise ArchiveError(f"{name} in it fails its checksum")
    if member.external_attr >> 16 & 0o100:
        target.chmod(0o755)
