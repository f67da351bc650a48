"""Shares TensorRT's kernel timings between builds. torch-tensorrt overwrites its file without a lock or a checksum."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...system import patient_files

_FOLDER_VARIABLE = "KILN_BACKEND_CACHE"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ABANDONED_DRAFT_S = 48 * 3600


@contextmanager
def private_timings(folder: Path, valid_for: str) -> Iterator[Path]:
    """A copy in `folder`, for one build, of the timings of the GPU and versions that `valid_for` names.

    After a success it replaces the shared file. Of two builds at once the later wins, which costs only time.
    """
    private, shared = folder / "timings", _shared_path(valid_for)
    if shared is not None and (timings := _read(shared)):
        private.write_bytes(timings)
    try:
        yield private
        if shared is not None:
            with suppress(OSError):  # A read-only or full cache fails no build.
                _replace(shared, private.read_bytes())
    finally:
        patient_files.unlink(private, missing_ok=True)


def _shared_path(valid_for: str) -> Path | None:
    folder = os.environ.get(_FOLDER_VARIABLE)
    return Path(folder, f"tensorrt-{hashlib.sha256(valid_for.encode()).hexdigest()[:16]}.timings") if folder else None


def _read(path: Path) -> bytes:
    try:
        data = patient_files.read_bytes(path)
    except OSError:
        return b""
    checksum, timings = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    return timings if hashlib.sha256(timings).digest() == checksum else b""


def _replace(path: Path, timings: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.urandom(4).hex()}.draft")
    try:
        draft.write_bytes(hashlib.sha256(timings).digest() + timings)
        patient_files.replace(draft, path)
    finally:
        patient_files.unlink(draft, missing_ok=True)
    for other in path.parent.glob("tensorrt-*.draft"):
        if time.time() - other.stat().st_mtime > _ABANDONED_DRAFT_S:
            patient_files.unlink(other)
