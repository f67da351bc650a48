"""Stand-ins for tensors, which note what is done with them and compute nothing."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from ..pool import dense_strides
from .steps import Address, Buffer, Call, Layout, Operand, Step, Unplannable, arguments_of


class Recording:
    def __init__(self, allocator: str) -> None:
        self.allocator = allocator
        """The wrapper's name for the function that allocates on its device."""
        self.steps: list[Step] = []
        self._count = 0

    def allocate(self, allocator: str, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> "Value":
        return self._new(Layout(whole_numbers(size), whole_numbers(stride), dtype), allocator)

    def empty(self, size: Sequence[int], dtype: torch.dtype) -> "Value":
        return self.allocate(self.allocator, size, dense_strides(size), dtype)

    def call(self, function: str, arguments: Sequence[Any], keywords: Mapping[str, Any], *, may_keep: bool) -> "Value":
        """`may_keep` unless the function is known neither to store its arguments nor to return a view of one."""
        result = self._new(None, None)
        named = {name: _operands(value) for name, value in keywords.items()}
        self.steps.append(step := Call(function, _operands(arguments), named, result.operand.buffer))
        for argument in arguments_of(step):
            if may_keep and isinstance(argument, Operand):
                argument.buffer.escapes = True
        return result

    def _new(self, layout: Layout | None, allocator: str | None) -> "Value":
        self._count += 1
        return Value(self, Operand(Buffer(f"buffer{self._count}", layout, allocator)))


def _operands(value: Any) -> Any:
    if type(value) in (list, tuple, torch.Size):
        return (list if isinstance(value, list) else tuple)(map(_operands, value))
    if isinstance(value, Value):
        return value.operand
    return value


def whole_numbers(values: Sequence[Any]) -> tuple[int, ...]:
    if not all(isinstance(value, int) for value in values):
        raise Unplannable("a size depends on the result of a call")
    return tuple(values)


class Value:
    """It has only those methods of a tensor that a plan can repeat, so any other use raises."""

    def __init__(self, recording: Recording, operand: Operand) -> None:
        self._recording, self.operand = recording, operand

    @property
    def _layout(self) -> Layout:
        if (layout := self.operand.layout or self.operand.buffer.layout) is None:
            raise Unplannable("the wrapper does not assert the layout of a result")
        return layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.size

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self._layout.dtype

    def size(self, dimension: int | None = None) -> Any:
        return self.shape if dimension is None else self.shape[dimension]

    def stride(self, dimension: int | None = None) -> Any:
        return self._layout.stride if dimension is None else self._layout.stride[dimension]

    def data_ptr(self) -> Address:
        return Address(self.operand.buffer, self.operand.offset * self.dtype.itemsize)

    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.stride(), dense_strides(self.shape), strict=True)
        return 0 in self.shape or all(length == 1 or step == dense for length, step, dense in steps)

    def reinterpret(self, size: Sequence[int], stride: Sequence[int], offset: int = 0) -> "Value":
        layout = Layout(whole_numbers(size), whole_numbers(stride), self.dtype)
        return Value(self._recording, Operand(self.operand.buffer, layout, self.operand.offset + offset))

    def unsqueeze(self, dimension: int) -> "Value":
        size, stride = list(self.shape), list(self.stride())
        size.insert(dimension, 1)
        stride.insert(dimension, 0)
        return self.reinterpret(size, stride)

    def contiguous(self) -> "Value":
        return self if self.is_contiguous() else self._recording.empty(self.shape, self.dtype).copy_(self)

    def copy_(self, *arguments: Any) -> "Value":
        self._recording.call("torch.Tensor.copy_", (self, *arguments), {}, may_keep=False)
        return self

    def zero_(self) -> "Value":
        self._recording.call("torch.Tensor.zero_", (self,), {}, may_keep=False)
        return self

    def __getitem__(self, index: int) -> "Value":
        return self._recording.call("getitem", (self, index), {}, may_keep=True)

    def _refuse(self, *_: object) -> NoReturn:
        raise Unplannable("what the wrapper does depends on the result of a call")

    # Python would answer these for any object.
    __bool__ = __eq__ = __iter__ = __str__ = _refuse
