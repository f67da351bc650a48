"""Turns an FX graph into MLIR's torch dialect, together with the kernels that it calls."""

import hashlib

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import FxImporter

from .cpu.lowering import KERNEL_CALL, definition


def import_graph(module: torch.fx.GraphModule) -> str:
    importer = FxImporter()
    function = importer.import_stateless_graph(module.graph)
    # The importer keeps the graph's order, and leaves an op that it does not know as a torch.operator.
    stand_ins = [
        op
        for op in function.regions[0].blocks[0].operations
        if op.operation.name == "torch.operator" and "kiln.iree_kernel" in str(op.attributes["name"])
    ]
    calls = module.graph.find_nodes(op="call_function", target=KERNEL_CALL)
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
    return "\n".join([function.operation.get_asm(assume_verified=True, use_local_scope=True), *definitions.values()])
