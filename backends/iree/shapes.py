"""The sizes of a graph's outputs in terms of its inputs' sizes, as JSON, so that torch can allocate the outputs."""

from typing import Any

import torch

from ...contract.sizes import OPERATIONS
from ...contract.values import dtype_name
from ..interface import UnsupportedError

Size = int | list[Any]
"""A number, ["size", input, axis], or the name of one of sympy's functions followed by its arguments."""


def describe_outputs(graph: torch.fx.Graph) -> list[dict[str, Any]]:
    known: dict[Any, Size] = {}
    for number, node in enumerate(graph.find_nodes(op="placeholder")):
        for axis, size in enumerate(node.meta["val"].shape):
            if isinstance(size, torch.SymInt):
                known[size.node.expr] = ["size", number, axis]
                offset, multiple = size.node.expr.as_coeff_Add()
                factor, symbol = multiple.as_coeff_Mul()
                known.setdefault(symbol, ["FloorDiv", ["Add", ["size", number, axis], -int(offset)], int(factor)])
    results: Any = graph.output_node().args[0]
    return [
        {
            "dtype": dtype_name(result.meta["val"].dtype),
            "shape": [
                size if isinstance(size, int) else _describe(size.node.expr, known) for size in result.meta["val"].shape
            ],
        }
        for result in results
    ]


def _describe(expression: Any, known: dict[Any, Size]) -> Size:
    if expression.is_Integer:
        return int(expression)
    if expression in known:
        return known[expression]
    if (name := type(expression).__name__) not in OPERATIONS:
        raise UnsupportedError(f"an output's size depends on {expression}, which the inputs' sizes do not tell")
    return [name, *(_describe(argument, known) for argument in expression.args)]
