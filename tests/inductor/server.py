"""Runs artifacts as a server would, with the pack imported twice: server.py PACK_ROOT CASES_FILE"""

import importlib.util
import sys
from pathlib import Path

import torch


def import_backend(name, root):
    spec = importlib.util.spec_from_file_location(name, root / "__init__.py")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return importlib.import_module(f"{name}.backends").backend("inductor")


def forbid_processes(event, arguments):
    if event in ("subprocess.Popen", "os.system", "os.fork", "os.posix_spawn", "os.exec"):
        raise AssertionError(f"the server started a process: {arguments}")


if __name__ == "__main__":
    sys.addaudithook(forbid_processes)
    device = torch.device("cpu")
    for name in ("first_name", "second_name"):
        backend = import_backend(name, Path(sys.argv[1]))
        assert backend.key_parts(device) and backend.toolchain(device)
        assert not any(backend.probe(device, recipe.name) for recipe in backend.recipes(device))
        for folder, handle, inputs, expected in torch.load(sys.argv[2]):
            with torch.inference_mode():
                torch.testing.assert_close(backend.load(Path(folder), handle, device)(inputs), expected)
    print([module for module in ("torch._inductor", "torch._dynamo", "triton") if module in sys.modules])
