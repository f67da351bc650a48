"""Opens an AOTInductor package. `aoti_load_package` is of no use here: it runs the C++ compiler to probe the CPU."""

from pathlib import Path

import torch

from ..interface import Handle, Program


def load_aoti(folder: Path, handle: Handle, device: torch.device) -> Program:
    index = -1 if device.index is None else device.index
    loader = torch._C._aoti.AOTIModelPackageLoader(str(folder / handle["package"]), "model", False, 1, index)

    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [output.contiguous() for output in loader.boxed_run(inputs)]

    return run
