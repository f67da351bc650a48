"""Makes a graph of its own from a range of another's operations, for `kiln bisect`."""

import operator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.fx import Node

from .trace import Function

_REAL = nullcontext()


def operations(program: torch.export.ExportedProgram) -> list[Node]:
    """The nodes that make tensors. Picking one from a tuple is part of the operation that made the tuple."""
    return [
        node
        for node in program.graph.nodes
        if node.op == "call_function"
        and node.target is not operator.getitem
        and isinstance(node.meta.get("val"), (torch.Tensor, list, tuple))
    ]


def cut_out(
    program: torch.export.ExportedProgram,
    tensors: list[torch.Tensor],
    start: int,
    stop: int,
    mode: AbstractContextManager[Any] = _REAL,
) -> tuple[torch.export.ExportedProgram, list[torch.Tensor], tuple[torch.Tensor, ...]]:
    """The part with static sizes, the values that reach it, and what it should return. `mode` is that of `tensors`."""
    whole = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    with mode:
        whole.run(*tensors)
    chosen = set(operations(program)[start:stop])
    chosen |= {user for node in chosen for user in node.users if user.target is operator.getitem}
    nodes = [node for node in program.graph.nodes if node in chosen]

    def is_tensor(node: Node) -> bool:
        return isinstance(whole.env[node], torch.Tensor)

    sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in chosen)
    inputs = list(filter(is_tensor, sources))
    outputs = [node for node in nodes if is_tensor(node) and (not node.users or not chosen.issuperset(node.users))]

    def part(*values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        known: dict[Node, Any] = {source: whole.env[source] for source in sources}
        known.update({source: value.clone() for source, value in zip(inputs, values, strict=True)})
        for node in nodes:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            assert callable(node.target)
            known[node] = node.target(*args, **kwargs)
        return tuple(known[node].contiguous() for node in outputs)

    examples = [whole.env[source].clone(memory_format=torch.contiguous_format) for source in inputs]
    with mode:
        expected = part(*examples)
    return torch.export.export(Function(part), tuple(examples), strict=False), examples, expected
