"""How a quantised linear layer stores its weight, and how it multiplies."""

from typing import NamedTuple

UNPACKED = "unpacked"
"""The weight is unpacked, and multiplied in the input's precision. The detail names its format."""
INT8 = "int8"
"""The detail is the size of the rotated groups, or 0."""
FP8 = "fp8"
KITCHEN = "kitchen"
"""The detail is a description for `kiln::kitchen_linear`."""


class Packing(NamedTuple):
    kind: str
    detail: str = ""
    rounds_input: bool = False
