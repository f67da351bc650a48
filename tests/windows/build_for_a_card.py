"""Builds a Flux block for sm_89 from fake tensors, as the worker does: build_for_a_card.py COMFYUI FOLDER

Prints what this Python has, and the artifact's handle.
"""

import ctypes
import json
import os
import re
import sys
import sysconfig
from pathlib import Path


def allow_fake_cuda_tensors(torch):
    """PyPI's torch for Windows has no CUDA, and so no device guard for it. The CPU's does nothing, and stands in."""
    library = Path(torch.__file__).with_name("lib") / "c10.dll"
    symbol = re.search(rb"\?device_guard_impl_registry@[^\0]+", library.read_bytes())[0].decode()
    guards = (ctypes.c_void_p * 2).in_dll(ctypes.CDLL(str(library)), symbol)
    guards[1] = guards[0]


def main(comfyui, folder):
    import torch
    from torch._subclasses import FakeTensorMode

    from support.pack import import_pack

    if torch.version.cuda is None:
        allow_fake_cuda_tensors(torch)
    os.environ["COMFYUI_PATH"] = comfyui
    import_pack()
    from card import blocks
    from comfyui_kiln import backends
    from comfyui_kiln.backends.described_card import answering_for
    from comfyui_kiln.backends.inductor.backend import LADDERS
    from comfyui_kiln.contract.card import typical_card
    from comfyui_kiln.worker.stand_ins import StandIns
    from inductor.programs import BACKEND, export

    device, recipe, block = torch.device("cuda", 0), LADDERS["cuda"][0], blocks.flux(dtype=torch.float16)
    with answering_for(typical_card("sm_89"), device.index):
        with FakeTensorMode():
            inputs = [torch.empty(tensor.shape, dtype=tensor.dtype, device=device) for tensor in block.tensors]
        with torch.no_grad(), StandIns().installed():
            program = export(block.function, inputs)
        job = backends.Build(program, inputs, recipe.name, recipe.flags, Path(folder), lambda stage: None, "sm_89")
        handle = backends.builder("inductor")(job)
    found = {
        "has_headers": Path(sysconfig.get_path("include"), "Python.h").exists(),
        "missing": [lack.what for lack in BACKEND.probe(device, recipe.name)],
        "handle": handle,
    }
    print(json.dumps(found))


if __name__ == "__main__":
    root = Path(__file__).parents[2]
    sys.path[:0] = [str(root / "tests"), str(root / "scripts")]
    main(*sys.argv[1:])
