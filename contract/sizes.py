"""Conditions on input sizes, as JSON trees: ["LessThan", ["size", 0, 1], 4096] is `inputs[0].shape[1] <= 4096`."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

Condition = Any
Shapes = Sequence[Sequence[int]]

OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "Max": max,
    "Min": min,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": lambda *parts: all(parts),
    "Or": lambda *parts: any(parts),
    "Not": operator.not_,
}
"""By the name of sympy's class."""


def evaluate(tree: Condition, shapes: Shapes) -> Any:
    if isinstance(tree, (int, float)):
        return tree
    name, *operands = tree
    if name == "size":
        return shapes[operands[0]][operands[1]]
    return OPERATIONS[name](*(evaluate(operand, shapes) for operand in operands))


def sizes_fit(conditions: Sequence[Condition], shapes: Shapes) -> bool:
    try:
        return all(evaluate(condition, shapes) for condition in conditions)
    except ZeroDivisionError:
        return False
