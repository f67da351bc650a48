"""A part's turn to time something, during which the scheduler suspends every other part.

The part makes the file WANTED, the scheduler renames it to GRANTED, and the part removes that.
"""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

WANTED, GRANTED = "turn.wanted", "turn.granted"
POLL_S = 0.05


@contextlib.contextmanager
def turn(folder: Path) -> Iterator[None]:
    (folder / WANTED).touch()
    while not (folder / GRANTED).exists():
        time.sleep(POLL_S)
    try:
        yield
    finally:
        (folder / GRANTED).unlink()
