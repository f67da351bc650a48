"""Shares plain TensorRT's kernel timings between builds. torch-tensorrt overwrites its file without a lock."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...system import patient_files
from ..kept_files import KEPT_FILES

_KIND = "timings"


@contextmanager
def private_timings(folder: Path, valid_for: str) -> Iterator[Path]:
    """A copy in `folder`, for one build, of the timings of the GPU and versions that `valid_for` names.

    After a success it replaces the shared file.
    """
    private = folder / _KIND
    if timings := KEPT_FILES.read(_KIND, valid_for):
        private.write_bytes(timings)
    try:
        yield private
        with suppress(FileNotFoundError):
            KEPT_FILES.write(_KIND, valid_for, private.read_bytes())
    finally:
        patient_files.unlink(private, missing_ok=True)
