"""Writes the body of a kernel as MLIR text."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

_NAME = re.compile(r"%\w+")


@dataclass(frozen=True)
class Expression:
    """Index arithmetic on values that are known only when the kernel runs."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: Index) -> Expression:
        return Expression(f"({self} + {other})")

    def __sub__(self, other: Index) -> Expression:
        return Expression(f"({self} - {other})")

    def __rsub__(self, other: Index) -> Expression:
        return Expression(f"({other} - {self})")

    def __mul__(self, other: Index) -> Expression:
        return Expression(f"({self} * {other})")

    def __floordiv__(self, other: Index) -> Expression:
        return Expression(f"({self} floordiv {other})")

    def __mod__(self, other: Index) -> Expression:
        return Expression(f"({self} mod {other})")

    __radd__ = __add__
    __rmul__ = __mul__


Index = Expression | int


def tiles(size: Index, tile: int) -> Index:
    return (size + (tile - 1)) // tile


def product(sizes: Sequence[Index]) -> Index:
    total: Index = 1
    for size in sizes:
        total = total * size
    return total


@dataclass(frozen=True)
class Buffer:
    """Row-major values of 32 bits, held in a flat memref."""

    name: str
    type: str
    shape: tuple[Index, ...]
    holds_pairs: bool = False
    """Whether each value is two bf16 numbers rather than one fp32. The last size then counts pairs."""

    def offset(self, position: Sequence[Index]) -> Index:
        flat: Index = 0
        for index, size in zip(position, self.shape, strict=True):
            flat = flat * size + index
        return flat

    def as_matrix(self) -> Buffer:
        return replace(self, shape=(product(self.shape[:-1]), self.shape[-1]))


@dataclass
class Loop:
    index: Expression
    values: list[str] = field(default_factory=list)
    """Inside the loop, the carried values, which the body replaces. After it, their final state."""


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def value(self, operation: str) -> str:
        name = self._new_name()
        self.lines.append(f"{name} = {operation}")
        return name

    def index(self, index: Index) -> str:
        return self._affine("apply", index)

    def least(self, *indices: Index) -> Expression:
        return Expression(self._affine("min", *indices))

    def workgroup(self, axis: int) -> Expression:
        return Expression(self.value(f"stream.dispatch.workgroup.id[{axis}] : index"))

    def scratch(self, *shape: int) -> Buffer:
        memref = f"memref<{math.prod(shape)}xf32>"
        # In the generic form, because the short one differs between MLIR releases.
        properties = "<{alignment = 64 : i64, operandSegmentSizes = array<i32: 0, 0>}>"
        return Buffer(self.value(f'"memref.alloca"() {properties} : () -> {memref}'), memref, shape)

    def constant(self, number: float, lanes: int) -> str:
        return self.value(f"arith.constant dense<{number:.8e}> : {vector(lanes)}")

    def arithmetic(self, operation: str, lanes: int, *operands: str) -> str:
        return self.value(f"{operation} {', '.join(operands)} : {vector(lanes)}")

    def broadcast(self, scalar: str, lanes: int) -> str:
        return self.value(f"vector.broadcast {scalar} : f32 to {vector(lanes)}")

    def load(self, buffer: Buffer, *position: Index, lanes: int = 0) -> str:
        """A vector of `lanes` values, or else a scalar."""
        place = self.place(buffer, position)
        return self.value(f"vector.load {place}, {vector(lanes)}" if lanes else f"memref.load {place}")

    def store(self, value: str, buffer: Buffer, *position: Index, lanes: int = 0) -> None:
        place = self.place(buffer, position)
        self.lines.append(
            f"vector.store {value}, {place}, {vector(lanes)}" if lanes else f"memref.store {value}, {place}"
        )

    def place(self, buffer: Buffer, position: Sequence[Index]) -> str:
        return f"{buffer.name}[{self.index(buffer.offset(position))}] : {buffer.type}"

    @contextlib.contextmanager
    def loop(self, stop: Index, step: int = 1, carried: Sequence[str] = (), lanes: int = 0) -> Iterator[Loop]:
        """Counts from 0, carrying vectors of `lanes` values from one round to the next."""
        loop = Loop(Expression(self._new_name()), [self._new_name() for _ in carried])
        header = f"scf.for {loop.index} = {self.index(0)} to {self.index(stop)} step {self.index(step)}"
        results = [self._new_name() for _ in carried]
        types = ", ".join([vector(lanes)] * len(carried))
        if carried:
            initial = ", ".join(f"{name} = {value}" for name, value in zip(loop.values, carried, strict=True))
            header = f"{', '.join(results)} = {header} iter_args({initial}) -> ({types})"
        self.lines.append(header + " {")
        yield loop
        if carried:
            self.lines.append(f"scf.yield {', '.join(loop.values)} : {types}")
        self.lines.append("}")
        loop.values = results

    def _affine(self, operation: str, *indices: Index) -> str:
        text = ", ".join(map(str, indices))
        names = list(dict.fromkeys(_NAME.findall(text)))
        symbols = ", ".join(f"s{number}" for number in range(len(names)))
        results = _NAME.sub(lambda name: f"s{names.index(name[0])}", text)
        return self.value(f"affine.{operation} affine_map<()[{symbols}] -> ({results})>()[{', '.join(names)}]")

    def _new_name(self) -> str:
        return f"%v{next(self._numbers)}"


def vector(lanes: int, element: str = "f32") -> str:
    return f"vector<{lanes}x{element}>"
