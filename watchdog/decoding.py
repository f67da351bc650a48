"""Turns whatever a compiler printed into text, line by line, since several tools share one log."""

import codecs
import re
import sys

_LINE = re.compile(rb"[^\n]*\n\x00?|[^\n]+")
_PLAIN_RUN = re.compile(rb"[\x20-\x7e]{8}")
_NOISE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ufeff]")
# MSVC writes its translated messages in the console's code page.
_LEGACY_ENCODING = "oem" if sys.platform == "win32" else "utf-8"


def decode_output(data: bytes) -> str:
    text = "".join(_decode_line(line) for line in _LINE.findall(data))
    return re.sub(r"\r+\n?", "\n", _NOISE.sub("", text))


def _decode_line(line: bytes) -> str:
    if _is_wide(line):
        return line.decode("utf-16-le", errors="replace")
    # Dropping NULs also recovers the ASCII in any UTF-16 that was not recognised.
    line = line.replace(b"\x00", b"").removeprefix(codecs.BOM_UTF16_LE).removeprefix(codecs.BOM_UTF16_BE)
    try:
        return line.decode("utf-8")
    except UnicodeDecodeError:
        return line.decode(_LEGACY_ENCODING, errors="replace")


def _is_wide(line: bytes) -> bool:
    """Whether the line is UTF-16LE, and reading it so cannot garble a message in plain bytes."""
    if len(line) % 2 or _PLAIN_RUN.search(line) or 0 in line[::2]:
        return False
    return line.startswith(codecs.BOM_UTF16_LE) or (line.endswith(b"\n\x00") and line.count(0) > 1)
