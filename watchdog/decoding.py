"""Turns whatever a compiler printed into text that is safe to show."""

import re

_NOISE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ufeff]")


def decode_output(data: bytes) -> str:
    """Reads UTF-8, with U+FFFD for other bytes. Drops colour codes and control characters, and unifies line ends."""
    return re.sub(r"\r+\n?", "\n", _NOISE.sub("", data.decode("utf-8", errors="replace")))
