"""Collects all that export and the compiler assumed about the sizes of a graph's inputs."""

from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from ..contract import Uncompilable
from ..contract.sizes import OPERATIONS, Condition, Shapes


def size_guards(program: torch.export.ExportedProgram, shapes: Shapes, least: int = 2) -> list[Condition]:
    """`shapes` are those of the examples for the first inputs. Call this after the build, which adds assumptions.

    `least` is what torch has taken for granted of each size that varies.
    """
    placeholders = program.graph.find_nodes(op="placeholder")[: len(shapes)]
    sizes = {
        ("size", index, dimension): size
        for index, node in enumerate(placeholders)
        for dimension, size in enumerate(node.meta["val"].shape)
    }
    try:
        return list(_conditions(sizes, least))
    except KeyError:
        # An assumption that the server could not check is known to hold at the examples' sizes only.
        return [("Equality", place, shapes[place[1]][place[2]]) for place in sizes]


def formula_in_sizes(inputs: Sequence[Any], number: torch.SymInt) -> Condition:
    """How the server works out a number that a block returns, such as the length of its cache."""
    places = {
        size.node.expr: ("size", index, dimension)
        for index, tensor in enumerate(inputs)
        for dimension, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt)
    }
    try:
        return _tree(number.node.expr, places)
    except KeyError as error:
        raise Uncompilable("it returns a number that Kiln cannot work out from the sizes") from error


def _conditions(sizes: dict[Condition, Any], least: int) -> Iterator[Condition]:
    symbolic = {place: size.node for place, size in sizes.items() if isinstance(size, torch.SymInt)}
    places = {node.expr: place for place, node in reversed(symbolic.items()) if node.expr.is_Symbol}
    for place, size in sizes.items():
        expected = _tree(symbolic[place].expr, places) if place in symbolic else size
        if expected != place:
            yield ("Equality", place, expected)
    if not symbolic:
        return
    environment: Any = next(iter(symbolic.values())).shape_env
    # A symbol that was replaced by another still has a range of its own.
    for symbol, bounds in environment.var_to_range.items():
        size = environment.replace(symbol)
        if size.free_symbols & places.keys():
            yield ("GreaterThan", _tree(size, places), int(max(bounds.lower, least)))
            if isinstance(bounds.upper, sympy.Integer):
                yield ("LessThan", _tree(size, places), int(bounds.upper))
    asserts = [entry for entries in environment.deferred_runtime_asserts.values() for entry in entries]
    for assumption in dict.fromkeys(environment.replace(entry.expr) for entry in (*environment.guards, *asserts)):
        if assumption is not sympy.true:
            yield _tree(assumption, places)


def _tree(expression: Any, places: dict[Any, Condition]) -> Condition:
    if expression.is_Symbol:
        return places[expression]
    if expression.is_Integer:
        return int(expression)
    if expression.is_Float:
        return float(expression)
    name = type(expression).__name__
    if name not in OPERATIONS:
        raise KeyError(name)
    return (name, *(_tree(operand, places) for operand in expression.args))
