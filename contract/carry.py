"""What a block carries from one chunk of a video to the next: a list of slots that all blocks share, and a cursor.

A block is given only the slots at the cursor, numbered from 0, so that equal blocks share one artifact. It returns
their new contents and the cursor's advance along with its result.
"""

from typing import Any, NoReturn

import torch

from . import Uncompilable

WINDOW = 2
"""The slots that one block may use: one for each of a residual block's convolutions."""


def find_carry(arguments: list[Any]) -> int | None:
    """The position of a list of slots that is followed by its cursor, a list of one index."""
    for position in range(len(arguments) - 1):
        slots, cursor = arguments[position], arguments[position + 1]
        if (
            type(slots) is list
            and type(cursor) is list
            and list(map(type, cursor)) == [int]
            and 0 <= cursor[0] < len(slots)
            and all(slot is None or isinstance(slot, (torch.Tensor, str)) for slot in slots)
        ):
            return position
    return None


def with_carry(
    args: tuple[Any, ...], kwargs: dict[str, Any], position: int, slots: Any, cursor: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same arguments with other slots and another cursor."""
    arguments = [*args, *kwargs.values()]
    arguments[position : position + 2] = slots, cursor
    return tuple(arguments[: len(args)]), dict(zip(kwargs, arguments[len(args) :], strict=True))


def _refuse(*_: object) -> NoReturn:
    raise Uncompilable("it keeps state between calls")


class Position:
    """The cursor's index in a trace. It hides its value, which proves that the block does the same anywhere."""

    def __init__(self, offset: int = 0) -> None:
        self.offset = offset

    def __add__(self, steps: int) -> "Position":
        return Position(self.offset + steps)

    __eq__ = __bool__ = __index__ = _refuse


class Window:
    """The slots in a trace. They can only be reached through a `Position`."""

    def __init__(self, slots: list[Any]) -> None:
        self.slots = slots

    def __getitem__(self, position: object) -> Any:
        return self.slots[self._offset(position)]

    def __setitem__(self, position: object, value: Any) -> None:
        self.slots[self._offset(position)] = value

    def _offset(self, position: object) -> int:
        if not isinstance(position, Position) or not 0 <= position.offset < len(self.slots):
            _refuse()
        return position.offset
