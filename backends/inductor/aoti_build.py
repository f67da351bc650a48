"""The `aoti` recipe: an AOTInductor package."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch._inductor

from ..interface import Handle

_PACKAGE_FILE = "model.pt2"


def build_aoti(
    graph: torch.fx.GraphModule, inputs: list[torch.Tensor], folder: Path, on_stage: Callable[[str], None]
) -> Handle:
    on_stage("compile")
    torch._inductor.aoti_compile_and_package(
        torch.export.export(graph, tuple(inputs), strict=False),
        package_path=str(folder / _PACKAGE_FILE),
        inductor_configs={"aot_inductor.compile_wrapper_opt_level": "O0"},  # the wrapper only calls kernels
    )
    return {"package": _PACKAGE_FILE}
