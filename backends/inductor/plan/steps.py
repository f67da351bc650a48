"""What a trace of the wrapper yields: buffers, and the steps that use them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..pool import extent


class Unplannable(Exception):
    """The wrapper does something that a plan cannot repeat."""


@dataclass(frozen=True)
class Layout:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return extent(self.size, self.stride) * self.dtype.itemsize


@dataclass(eq=False)
class Buffer:
    """An input, a constant, the result of a call, or memory that the wrapper allocates."""

    name: str
    """Its variable in the plan."""
    layout: Layout | None = None
    """That of a result is unknown until the wrapper asserts it. A result need not be a tensor."""
    allocator: str | None = None
    """The wrapper's name for the function that allocates it, if the wrapper does."""
    escapes: bool = False
    """Whether something may hold on to it after its last step: the caller, or Python that the wrapper calls."""


@dataclass(frozen=True)
class Address:
    buffer: Buffer
    offset: int
    """In bytes."""


@dataclass(frozen=True)
class Operand:
    """A buffer as a tensor."""

    buffer: Buffer
    layout: Layout | None = None
    """None for the buffer's own."""
    offset: int = 0
    """In elements."""


@dataclass(frozen=True)
class Stream:
    """torch's current one at the time of a call."""

    device_index: int


@dataclass(frozen=True)
class Constant:
    """An object that is handed on as it is."""

    value: Any


@dataclass
class Call:
    """Of a Python function, which is looked up in the wrapper's globals at each call."""

    function: str
    arguments: Sequence[Any]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    result: Buffer | None = None


@dataclass
class NativeCall:
    """Of a C entry point, as `steps.h` describes them."""

    function: int
    arguments: Sequence[Address | int | float]


Step = Call | NativeCall


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def arguments_of(step: Step) -> Iterator[Any]:
    return leaves([step.arguments, list(step.keywords.values())] if isinstance(step, Call) else step.arguments)


def buffers_of(step: Step) -> list[Buffer]:
    used = [argument.buffer for argument in arguments_of(step) if isinstance(argument, Address | Operand)]
    return [*used, step.result] if isinstance(step, Call) and step.result else used
