"""Turns an FX graph into MLIR's torch dialect, together with the kernels that it calls."""

import hashlib
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import FxImporter

from .cpu.lowering import KERNEL_CALL, definition


def import_graph(module: torch.fx.GraphModule) -> str:
    """Its function `main` takes the graph's inputs, and then a tensor to fill for each of its outputs."""
    importer = FxImporter()
    function = importer.import_stateless_graph(module.graph, func_name="graph", func_visibility="private")
    kernels = _link_kernels(module.graph, function)
    graph = function.operation.get_asm(assume_verified=True, use_local_scope=True)
    return "\n".join([_entry_point(function.type), graph, *kernels])


def _entry_point(signature: Any) -> str:
    inputs = [f"%input{number}" for number in range(len(signature.inputs))]
    results = [f"%result{number}" for number in range(len(signature.results))]
    parameters = [f"{name}: {kind}" for name, kind in zip(inputs, signature.inputs, strict=True)]
    body = [f"{', '.join(results)} = call @graph({', '.join(inputs)}) : {signature}"]
    for number, kind in enumerate(map(str, signature.results)):
        mutable = kind.replace("vtensor", "tensor")
        parameters.append(f"%output{number}: {mutable}")
        body.append(f"torch.overwrite.tensor.contents %result{number} overwrites %output{number} : {kind}, {mutable}")
    return "\n  ".join([f"func.func @main({', '.join(parameters)}) {{", *body, "return\n}"])


def _link_kernels(graph: torch.fx.Graph, function: Any) -> list[str]:
    """Makes `function` call Kiln's kernels, and returns their definitions."""
    # The importer keeps the graph's order, and leaves an op that it does not know as a torch.operator.
    stand_ins = [
        op
        for op in function.regions[0].blocks[0].operations
        if op.operation.name == "torch.operator" and "kiln.iree_kernel" in str(op.attributes["name"])
    ]
    calls = graph.find_nodes(op="call_function", target=KERNEL_CALL)
    definitions = {}
    for call, stand_in in zip(calls, stand_ins, strict=True):
        digest = hashlib.sha256(definition(call, "kernel").encode()).hexdigest()[:8]
        symbol = f"{call.args[0]}_{digest}"
        definitions[symbol] = definition(call, symbol)
        with stand_in.location, ir.InsertionPoint(stand_in):
            replacement = ir.Operation.create(
                "func.call",
                results=[stand_in.result.type],
                operands=[value for value in stand_in.operands if str(value.type).startswith("!torch.vtensor")],
                attributes={"callee": ir.FlatSymbolRefAttr.get(symbol)},
            )
        stand_in.result.replace_all_uses_with(replacement.result)
        stand_in.erase()
    return list(definitions.values())
