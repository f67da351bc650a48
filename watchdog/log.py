"""The file that a process tree writes to, kept to a bounded size."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from .decoding import decode_output

HEAD_BYTES = 16 * 1024
TAIL_BYTES = 48 * 1024
MAX_FILE_BYTES = 1024 * 1024
_GAP = b"\n[... output left out ...]\n"


class Log:
    """Writers must append, so that they carry on at the new end after a trim.

    The log is read in sections, one for each watch.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._section_start = 0
        self._trimmed_bytes = 0

    def create(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(b"")

    def written_bytes(self) -> int:
        """All output so far, what was trimmed included."""
        return self._size() + self._trimmed_bytes

    def begin_section(self, written_bytes: int) -> None:
        """Leave the first `written_bytes` of output out of `text` from now on."""
        self._section_start = max(0, written_bytes - self._trimmed_bytes)

    def text(self) -> str:
        try:
            with self.path.open("rb") as file:
                return decode_output(self._excerpt(file))
        except OSError:
            return ""

    def is_oversized(self) -> bool:
        return self._size() > MAX_FILE_BYTES

    def trim(self) -> None:
        """Keep only the head and tail of the current section. The writers should be at rest."""
        with suppress(OSError), self.path.open("r+b") as file:
            excerpt = self._excerpt(file)
            self._trimmed_bytes += file.seek(0, os.SEEK_END) - len(excerpt)
            self._section_start = 0
            # Overwriting before truncating needs no free space.
            file.seek(0)
            file.write(excerpt)
            file.truncate()

    def _excerpt(self, file: BinaryIO) -> bytes:
        end = file.seek(0, os.SEEK_END)
        # Opening /dev/stderr for writing truncates the file under us.
        start = file.seek(self._section_start if self._section_start <= end else 0)
        if end - start <= HEAD_BYTES + len(_GAP) + TAIL_BYTES:
            return file.read(end - start)
        head = file.read(HEAD_BYTES)
        file.seek(end - TAIL_BYTES)
        return head + _GAP + file.read(TAIL_BYTES)

    def _size(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0
