"""Files that a compiler's library keeps between builds and loads. Losing one costs only time."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from ..store import KEPT_PREFIX
from ..system import patient_files

FOLDER_VARIABLE = "KILN_BACKEND_CACHE"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ABANDONED_DRAFT_S = 48 * 3600
_MOST_BYTES = 512 << 20


class KeptFiles:
    """Each is checksummed and replaced whole, since the libraries trust what they are given. The later write wins."""

    def __init__(self) -> None:
        self.folder = Path(named) if (named := os.environ.get(FOLDER_VARIABLE)) else None
        """The server sets it, and names it to its workers."""

    def read(self, kind: str, valid_for: str) -> bytes:
        """Empty if there is no sound file."""
        if (path := self._path(kind, valid_for)) is None:
            return b""
        try:
            data = patient_files.read_bytes(path)
        except OSError:
            return b""
        with suppress(OSError):
            os.utime(path)
        checksum, content = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        return content if hashlib.sha256(content).digest() == checksum else b""

    def write(self, kind: str, valid_for: str, content: bytes) -> None:
        """A read-only or full cache is no error."""
        if (path := self._path(kind, valid_for)) is None:
            return
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.urandom(4).hex()}.draft")
            try:
                draft.write_bytes(hashlib.sha256(content).digest() + content)
                patient_files.replace(draft, path)
            finally:
                patient_files.unlink(draft, missing_ok=True)
            _trim(path.parent)

    def _path(self, kind: str, valid_for: str) -> Path | None:
        digest = hashlib.sha256(valid_for.encode()).hexdigest()[:16]
        return self.folder and self.folder / f"{KEPT_PREFIX}{digest}.{kind}"


def _trim(folder: Path) -> None:
    """Removes abandoned drafts, and the files that were used longest ago once all take too much room."""
    total, files = 0, [(path.stat(), path) for path in folder.glob(f"{KEPT_PREFIX}*")]
    for stat, path in sorted(files, key=lambda each: -each[0].st_mtime):
        if path.suffix == ".draft":
            must_go = time.time() - stat.st_mtime > _ABANDONED_DRAFT_S
        else:
            total += stat.st_size
            must_go = total > _MOST_BYTES
        if must_go:
            patient_files.unlink(path)


KEPT_FILES = KeptFiles()
