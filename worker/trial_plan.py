"""Works out from a graph at which sizes its trial can run, and how much of the card's memory that takes."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ..backends.ops.opaque_linear import opaque_linear
from ..contract.messages import Request, TrialPlan
from ..contract.sizes import Condition, sizes_fit
from .examples import Layout, weight_pools

SMALL_BYTES = 256 << 20
"""Of activations. With the weights and the worker's CUDA context, a trial then takes about 1 GB."""
_MARGIN = 1.2
"""For the workspaces of libraries, the temporaries within ops, and the allocator's rounding."""
_SHORTEST = 8
_MULTIPLES = (1, 16, 64)

_Values = dict[Any, Any]
"""By a graph's symbols, their sizes."""


def plan_trial(
    program: torch.export.ExportedProgram,
    request: Request,
    conditions: Sequence[Condition],
    int8_copies: Sequence[int] = (),
) -> TrialPlan:
    """`conditions` are the artifact's size guards. One of exact sizes can only be tried at those."""
    graph = _Graph(program, request["inputs"])
    values = graph.examples
    while graph.activation_bytes(values) > SMALL_BYTES:
        fitting = (each for each in _halved(values) if graph.admits(each) and sizes_fit(conditions, graph.shapes(each)))
        if (smaller := next(fitting, None)) is None:
            break
        values = smaller
    weights = _bytes([pool for pool, _ in weight_pools(request["weights"])]) + graph.opaque_weight_bytes()
    weights += sum(math.prod([*request["inputs"], *request["weights"]][at][0]) for at in int8_copies)
    return {
        "shapes": graph.shapes(values),
        "trial_bytes": weights + graph.activation_bytes(values),
        "timing_bytes": weights + graph.activation_bytes(graph.examples),
        "input_bytes": _bytes(request["inputs"]),
    }


def _bytes(layouts: Sequence[Layout]) -> int:
    return sum(math.prod(shape) * int(getattr(torch, dtype).itemsize) for shape, dtype in layouts)


def _halved(values: _Values) -> Iterator[_Values]:
    """The longest size first. Sizes that are equal stay so."""
    for length in sorted(set(values.values()), reverse=True):
        for multiple in _MULTIPLES:
            if (half := length // 2 // multiple * multiple) >= _SHORTEST:
                yield {symbol: half if value == length else value for symbol, value in values.items()}


def _tensors(node: Node) -> list[torch.Tensor]:
    return [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


def _size(size: Any, values: _Values) -> int:
    if isinstance(size, int):
        return size
    known = sympy.sympify(size.node.expr.xreplace(values))
    return int(known) if known.is_number else size.node.hint or 1


class _Graph:
    def __init__(self, program: torch.export.ExportedProgram, inputs: Sequence[Layout]) -> None:
        self._nodes = list(program.graph.nodes)
        placeholders = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
        self._inputs = placeholders[: len(inputs)]
        self.examples: _Values = {
            size.node.expr: length
            for tensor, (shape, _) in zip(self._inputs, inputs, strict=True)
            for size, length in zip(tensor.shape, shape, strict=True)
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
        }
        given = {tensor.untyped_storage()._cdata for tensor in placeholders}
        self._lives: dict[int, tuple[torch.Tensor, int, int]] = {}
        """By storage: the tensor that it was made for, and the positions of its first and last use."""
        for position, node in enumerate(self._nodes):
            for tensor in (tensor for each in (node, *node.all_input_nodes) for tensor in _tensors(each)):
                if (storage := tensor.untyped_storage()._cdata) not in given:
                    self._lives[storage] = *self._lives.get(storage, (tensor, position))[:2], position

    def shapes(self, values: _Values) -> list[list[int]]:
        return [[_size(size, values) for size in tensor.shape] for tensor in self._inputs]

    def admits(self, values: _Values) -> bool:
        """Fakes of custom ops check nothing, so no guard says that a mask must be as long as the keys."""
        for node in self._nodes:
            if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace != "aten":
                sizes = [size for source in node.all_input_nodes for each in _tensors(source) for size in each.shape]
                changes = {
                    (_size(size, self.examples), _size(size, values)) for size in sizes if not isinstance(size, int)
                }
                if any(one[0] == other[0] for one, other in combinations(changes, 2)):
                    return False
        return True

    def activation_bytes(self, values: _Values) -> int:
        """The inputs, the most that one run holds at once, and the other run's results, which are about as large."""

        def nbytes(tensor: torch.Tensor) -> int:
            return math.prod(_size(size, values) for size in tensor.shape) * tensor.dtype.itemsize

        changes = [0] * (len(self._nodes) + 1)
        for tensor, first, last in self._lives.values():
            changes[first] += nbytes(tensor)
            changes[last + 1] -= nbytes(tensor)
        results = [tensor for node in self._nodes[-1].all_input_nodes for tensor in _tensors(node)]
        return int(_MARGIN * max(accumulate(changes))) + sum(map(nbytes, [*self._inputs, *results]))

    def opaque_weight_bytes(self) -> int:
        calls = [
            (_tensors(node.all_input_nodes[0])[0], node.args[2]) for node in self._nodes if node.target is opaque_linear
        ]
        matrices = {(_size(given.shape[-1], self.examples), rows, given.dtype.itemsize) for given, rows in calls}
        return sum(map(math.prod, matrices))
