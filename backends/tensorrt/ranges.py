"""Chooses the range of shapes that an engine takes. TensorRT needs both ends, and the graph must be valid at each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from .lowering import input_values

# Memory is planned for the top of a range, and kernels are timed only at the example.
_SMALLEST_FACTOR, _LARGEST_FACTOR = 0.25, 2.0
_MOST_ELEMENTS = 2**31 - 1
_NEIGHBOURS = 64

Point = dict[sympy.Symbol, sympy.Integer]


@dataclass(frozen=True)
class ShapeRange:
    smallest: tuple[int, ...]
    example: tuple[int, ...]
    largest: tuple[int, ...]


def choose_ranges(program: torch.export.ExportedProgram) -> list[ShapeRange]:
    """One for each input. The choice is recorded in the sizes' ShapeEnv, so that it becomes a guard."""
    shapes = [value.shape for value in input_values(program)]
    symbolic: list[Any] = [size for shape in shapes for size in shape if isinstance(size, torch.SymInt)]
    if not symbolic:
        return [ShapeRange(*[tuple(shape)] * 3) for shape in shapes]
    environment = symbolic[0].node.shape_env
    sizes = list(dict.fromkeys(map(_expression, symbolic)))
    symbols = sorted({symbol for size in sizes for symbol in size.free_symbols}, key=str)
    example = {symbol: sympy.Integer(environment.backed_var_to_val[symbol]) for symbol in symbols}
    # What the example itself breaks, or does not decide, no choice of ends can mend.
    rules = [rule for rule in (*_assumptions(environment), *_volume_limits(program)) if _holds(rule, example)]
    low = _corner(example, _SMALLEST_FACTOR, [*rules, *(size <= size.xreplace(example) for size in sizes)])
    high = _corner(example, _LARGEST_FACTOR, [*rules, *(size >= size.xreplace(example) for size in sizes)])
    ranges = [ShapeRange(*(_shape_at(shape, point) for point in (low, example, high))) for shape in shapes]
    for shape, chosen in zip(shapes, ranges, strict=True):
        for size, smallest, largest in zip(shape, chosen.smallest, chosen.largest, strict=True):
            torch._check(size >= smallest)
            torch._check(size <= largest)
    return ranges


def _assumptions(environment: Any) -> Iterator[Any]:
    asserts = [entry for entries in environment.deferred_runtime_asserts.values() for entry in entries]
    for entry in (*environment.guards, *asserts):
        yield environment.replace(entry.expr)
    for symbol, bounds in environment.var_to_range.items():
        size = environment.replace(symbol)
        # Export assumes that no symbolic size is 0 or 1.
        yield size >= max(bounds.lower, 2)
        if isinstance(bounds.upper, sympy.Integer):
            yield size <= bounds.upper


def _volume_limits(program: torch.export.ExportedProgram) -> set[Any]:
    """Many of TensorRT's kernels index with 32 bits."""
    values = (node.meta.get("val") for node in program.graph.nodes)
    volumes = {sympy.Mul(*map(_expression, value.shape)) for value in values if isinstance(value, torch.Tensor)}
    return {volume <= _MOST_ELEMENTS for volume in volumes}


def _corner(example: Point, factor: float, rules: list[Any]) -> Point:
    """Move one symbol after another towards `factor` times its example, as far as the rules allow."""
    corner = dict(example)
    for symbol, start in example.items():
        concerned = [rule for rule in rules if symbol in rule.free_symbols]
        for candidate in _candidates(int(start), factor):
            moved = {**corner, symbol: sympy.Integer(candidate)}
            if all(_holds(rule, moved) for rule in concerned):
                corner = moved
                break
    return corner


def _candidates(start: int, factor: float) -> Iterator[int]:
    """Farthest first. Each distance comes with its neighbours, as a size may have to be a multiple of something."""
    step = -1 if factor > 1 else 1
    for share in (1, 1 / 2, 1 / 4):
        yield from range(round(start + start * (factor - 1) * share), start, step)[:_NEIGHBOURS]


def _holds(rule: Any, point: Point) -> bool:
    try:
        return bool(rule.xreplace(point) == sympy.true)
    except ZeroDivisionError:
        return False


def _shape_at(shape: torch.Size, point: Point) -> tuple[int, ...]:
    return tuple(int(_expression(size).xreplace(point)) for size in shape)


def _expression(size: int | torch.SymInt) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
