"""JSON files that carry their format version and their own checksum."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from ..system import patient_files

FORMAT_VERSION = 1


class DamageError(Exception):
    """What is stored is certainly wrong, as opposed to unreadable for now."""


# What reading raises when a file or folder is missing or has become the other.
MISSING = (FileNotFoundError, IsADirectoryError, NotADirectoryError)


def short_digest(value: object, length: int) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def write_record(path: Path, fields: dict[str, Any]) -> None:
    """Write and flush to the disk. Not atomic: write under a private name, then rename."""
    body = json.dumps({"format": FORMAT_VERSION, **fields}).encode()
    with path.open("wb") as file:
        file.write(_envelope(body))
        file.flush()
        os.fsync(file.fileno())


def read_record(path: Path) -> dict[str, Any]:
    try:
        data = patient_files.read_bytes(path)
    except MISSING as error:
        raise DamageError(f"{path} is missing") from error
    body = data.partition(b'"record": ')[2][: -len(b"}\n")]
    if data != _envelope(body):
        raise DamageError(f"{path} fails its checksum")
    try:
        fields = json.loads(body)
    except ValueError as error:
        raise DamageError(f"{path} is not JSON") from error
    if not isinstance(fields, dict) or fields.get("format") != FORMAT_VERSION:
        raise DamageError(f"{path} is not in format {FORMAT_VERSION}")
    return fields


def _envelope(body: bytes) -> bytes:
    return b'{"sha256": "%s", "record": %s}\n' % (hashlib.sha256(body).hexdigest().encode(), body)
