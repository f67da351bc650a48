"""Numbers on the command line."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

_Number = TypeVar("_Number", int, float)


def at_least(least: _Number) -> Callable[[str], _Number]:
    """A type for argparse. A whole number as `least` admits only whole numbers."""

    def read(text: str) -> _Number:
        try:
            number = type(least)(text)
            if least <= number < math.inf:
                return number
        except ValueError:
            pass
        kind = "a whole number" if isinstance(least, int) else "a number"
        raise argparse.ArgumentTypeError(f"must be {kind}, {least:g} or more, and not {text!r}")

    return read
