"""Numbers on the command line."""

import argparse
from collections.abc import Callable
from typing import TypeVar

from ..runtime.settings import LARGEST_NUMBER

_Number = TypeVar("_Number", int, float)


def at_least(least: _Number) -> Callable[[str], _Number]:
    """A type for argparse. A whole number as `least` admits only whole numbers."""

    def read(text: str) -> _Number:
        try:
            number = type(least)(text)
            if least <= number <= LARGEST_NUMBER:
                return number
        except ValueError:
            pass
        kind = "a whole number" if isinstance(least, int) else "a number"
        raise argparse.ArgumentTypeError(f"must be {kind} from {least:g} to {LARGEST_NUMBER:.0f}, and not {text!r}")

    return read
