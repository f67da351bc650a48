"""Runs a GPU artifact through torch's own static launcher, over `driver.c`: real_launcher.py DRIVER CASE_FILE

Prints the launches that reach the driver. It is a process of its own because a driver cannot be unloaded.
"""

import contextlib
import ctypes
import json
import sys
from pathlib import Path

import pytest
import torch

STREAM = 0x57EA
Launch = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


def run_on_host_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "_DeviceGuard", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(
        torch._C._dynamo.guards,
        "_empty_strided_cuda",
        lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype),
    )


def main(driver, case_file):
    from card.counts import Counts, OnHost
    from support.pack import import_pack

    import_pack()
    from comfyui_kiln import backends

    folder, handle, inputs, simulated = torch.load(case_file)
    declared = {launch[0]: launch[-1] for launch in simulated}
    launches = []

    def read(address, size, like):
        """A pointer is shown as whether it is set."""
        return [size, type(like)((ctypes.c_int32 if size == 4 else ctypes.c_int64).from_address(address).value)]

    @Launch
    def on_launch(name, blocks, threads, stream, parameters):
        values = [read(parameters[index], *parameter) for index, parameter in enumerate(declared[name.decode()])]
        launches.append([name.decode(), blocks, threads, stream, values])

    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(driver), "on_launch")
    hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
    run_on_host_memory(pytest.MonkeyPatch())
    with OnHost(Counts()):
        backends.backend("inductor").load(Path(folder), handle, torch.device("cuda", 0))(inputs)
    print(json.dumps(launches))


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])
    main(*sys.argv[1:])
