"""A step as plain data: torch's ops and the calls of artifacts, in their order. Both sides make a program of it.

Each tensor has a number, its slot. An argument is `("slot", n)`, `("list", ...)`, `("torch", name)` for a dtype or
the like, `("device", name)`, or a plain value after the name of its type, which keeps 1, 1.0 and True apart.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypedDict

import torch
from torch.fx import Graph, GraphModule, Node

from .recording import Program
from .values import Spec, dtype_name

ARTIFACT = "artifact"
"""In place of an op's name. Its arguments are the artifact's number and the slots of its tensors."""
CONSTANT = "constant"
"""In place of an op's name. Its arguments are the values, the dtype's name and the device of a new tensor."""

Given = tuple[int, Sequence[int], Sequence[int], str]
"""The slot, shape, strides and dtype of a tensor that the program takes."""
Entry = tuple[str, Sequence[Any], dict[str, Spec], int | Sequence[int]]
"""An op's name such as `add.Tensor`, its arguments, its keyword arguments, and the slot or slots of its result."""


class Tape(TypedDict):
    givens: list[Given]
    entries: list[Entry]
    outputs: list[int]


def given(slot: int, tensor: torch.Tensor) -> Given:
    return slot, tuple(tensor.shape), tensor.stride(), dtype_name(tensor.dtype)


def of_one_call(tensors: Sequence[torch.Tensor], outputs: int) -> Tape:
    """The tape of a step that does nothing but call one artifact with these tensors."""
    taken, results = list(range(len(tensors))), list(range(len(tensors), len(tensors) + outputs))
    return {
        "givens": list(map(given, taken, tensors)),
        "entries": [(ARTIFACT, (0, taken), {}, results)],
        "outputs": results,
    }


def slots_read(entry: Entry) -> Iterator[int]:
    name, args, kwargs, _ = entry
    if name == ARTIFACT:
        yield from args[1]
    elif name != CONSTANT:
        specs = [*args, *kwargs.values()]
        for spec in specs:
            if spec[0] == "slot":
                yield spec[1]
            elif spec[0] == "list":
                specs += spec[1:]


def program_of(tape: Tape, artifacts: Sequence[Program]) -> Program:
    """It takes the tape's givens, and frees each tensor after its last use."""
    graph = Graph()
    nodes: dict[int, Node] = {slot: graph.placeholder(f"given{slot}") for slot, *_ in tape["givens"]}
    calls = list(map(_as_function, artifacts))

    def argument(spec: Spec) -> Any:
        if spec[0] == "slot":
            return nodes[spec[1]]
        if spec[0] == "list":
            return list(map(argument, spec[1:]))
        return (
            getattr(torch, spec[1]) if spec[0] == "torch" else torch.device(spec[1]) if spec[0] == "device" else spec[1]
        )

    for name, args, kwargs, result in tape["entries"]:
        if name == ARTIFACT:
            node = graph.call_function(calls[args[0]], ([nodes[slot] for slot in args[1]],))
        elif name == CONSTANT:
            node = graph.call_function(_as_constant(*args))
        else:
            keywords = {key: argument(spec) for key, spec in kwargs.items()}
            op = attrgetter(name)(torch.ops.aten)
            node = graph.create_node("call_function", op, tuple(map(argument, args)), keywords, name="step")
        if isinstance(result, int):
            nodes[result] = node
        else:
            nodes.update({slot: graph.call_method("__getitem__", (node, at)) for at, slot in enumerate(result)})
    graph.output([nodes[slot] for slot in tape["outputs"]])
    function = GraphModule({}, graph).forward
    return lambda tensors: function(*tensors)


def _as_function(program: Program) -> Program:
    def artifact(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        return program(tensors)

    return artifact


def _as_constant(values: Any, dtype: str, device: str) -> Callable[[], torch.Tensor]:
    tensor = torch.tensor(values, dtype=getattr(torch, dtype), device=device)

    def constant() -> torch.Tensor:
        return tensor.clone()

    return constant
