"""Turns an FX graph into MLIR's torch dialect."""

import torch
from iree.compiler.extras.fx_importer import FxImporter




def import_graph(module: torch.fx.GraphModule) -> str:
    importer = FxImporter()
    importer.import_stateless_graph(module.graph)
    return str(importer.module)
