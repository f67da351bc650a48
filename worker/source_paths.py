"""Blanks the paths of source files that compilers leave in a binary, since they hold the user's name."""

import os
import re
import sys
from pathlib import Path

_SUFFIXES = (".dll", ".pyd", ".vmfb", *[".so"] * (sys.platform != "darwin"))
"""On macOS a changed library loses its signature."""


def blank_source_paths(artifact: Path) -> None:
    """They serve only messages and debuggers. Each keeps its length, and a library's search path stays as it is."""
    home, prefix, own = (
        _spellings(folder) for folder in (Path(os.path.expanduser("~")), Path(sys.prefix), artifact.parent)
    )
    pattern = re.compile(rb"%b|(?:%b|%b)(?=[\\/][^\0:;]{1,400}?\.(?:h|hpp|cpp)\b)" % (own, prefix, home), re.IGNORECASE)
    for path in artifact.iterdir():
        if path.suffix in _SUFFIXES:
            path.write_bytes(pattern.sub(lambda found: b"_" * len(found[0]), path.read_bytes()))


def _spellings(folder: Path) -> bytes:
    """A pattern that matches nothing for a disk's root."""
    return rb"[\\/]+".join(map(re.escape, re.split(rb"[\\/]", os.fsencode(folder)))) if folder.name else rb"(?!)"
