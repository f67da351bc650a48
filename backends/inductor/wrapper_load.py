"""Runs Inductor's Python wrapper without Inductor: the names that its header would import are supplied here."""

import functools
import math
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import torch

from ..interface import Handle, Program
from ..ops.attention import call_as_the_block_did, run_chosen_kernel
from ..ops.fastest_attention import CHOOSER
from ..ops.int8_choice import Int8Chooser
from ..ops.kitchen_linear import multiply as multiply_in_kitchen
from ..ops.opaque_call import call_out
from ..ops.opaque_linear import call_layer
from .cpu.calls import NAMESPACE, Kernels
from .gpu.launcher import for_any_stream
from .library import Entry, open_library, step_runner
from .plan.planned import planned
from .pool import POOL

WRAPPER_FILE = "wrapper.py"
CONSTANTS_FILE = "constants.pt"

_guards: Any = torch._C._dynamo.guards  # part of torch's C core, unlike torch._dynamo


class _WrapperLoader(SourceFileLoader):
    def set_data(self, *_: Any, **__: Any) -> None:
        """Bytecode does not belong in the artifact's folder."""


def _assert_tensor_metadata(
    tensor: torch.Tensor | None, size: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, op: str = ""
) -> None:
    """The kernel that follows reads raw memory, so an op must return what its fake promised."""
    if tensor is not None:
        if tensor.dtype != dtype:
            raise TypeError(f"{op} returned {tensor.dtype} instead of {dtype}")
        _guards.assert_size_stride(tensor, size, stride, op)


def wrapper_globals() -> dict[str, Any]:
    """Those that are the same for every artifact."""
    return {
        "torch": torch,
        "aten": torch.ops.aten,
        "math": math,
        "inf": math.inf,
        "nan": math.nan,
        "device": torch.device,
        "extern_kernels": torch,  # mm, addmm, bmm and convolution go by torch's own names
        "empty_strided": torch.empty_strided,
        "empty_strided_cpu": POOL.empty_strided,
        "empty_strided_cuda": _guards._empty_strided_cuda,
        "get_raw_stream": getattr(torch._C, "_cuda_getCurrentRawStream", None),  # torch's CPU builds have none
        "reinterpret_tensor": _guards._reinterpret_tensor,
        # Kiln's ops are Python, and a way through torch's dispatcher and back takes longer than a kernel's launch.
        "kiln_attention": run_chosen_kernel,
        "kiln_attention_fastest": CHOOSER.attend,
        "kiln_kitchen_linear": multiply_in_kitchen,
        "kiln_opaque_attention": call_as_the_block_did,
        "kiln_opaque_call": call_out,
        "kiln_opaque_linear": call_layer,
        "assert_tensor_metadata": _assert_tensor_metadata,
        **{name: getattr(_guards, name) for name in dir(_guards) if name.startswith(("assert_", "copy_"))},
    }


def _gpu_globals(folder: Path, binaries: list[dict[str, Any]], device: torch.device) -> dict[str, Any]:
    launcher: Any = torch._C._StaticCudaLauncher
    functions = {}
    with torch.cuda.device(device):
        for binary in binaries:
            symbol = binary.get("symbol", binary["name"])
            *_, functions[binary["name"]], _registers, _spills = launcher._load_kernel(
                str(folder / binary["file"]), symbol, binary["shared_bytes"], torch.cuda.current_device()
            )
    return {"gpu_functions": functions, "launch_on_gpu": for_any_stream(launcher._launch_kernel)}


def load_wrapper(folder: Path, handle: Handle, device: torch.device) -> Program:
    module = types.ModuleType("kiln_wrapper")
    names = vars(module)
    names.update(wrapper_globals(), planned=functools.partial(planned, on_gpu=device.type != "cpu"))
    if handle["kernels"]:
        library = open_library(folder / handle["fused"])
        names.update({name: Entry(library, name, kinds) for name, kinds in handle["kernels"].items()})
        names["run_steps"] = step_runner(library)
    if handle["tuned"]:
        names[NAMESPACE] = Kernels(folder / handle["tuned"])
        names["run_steps"] = names[NAMESPACE].run_steps
    if handle["binaries"]:
        names.update(_gpu_globals(folder, handle["binaries"], device), kiln_int8_fastest=Int8Chooser(names).multiply)
    if (folder / CONSTANTS_FILE).exists():
        names.update(torch.load(folder / CONSTANTS_FILE, weights_only=True))
    _WrapperLoader(module.__name__, str(folder / WRAPPER_FILE)).exec_module(module)

    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(map(torch.Tensor.contiguous, module.call(inputs)))

    def run_on_gpu(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if torch.cuda.current_device() == (device.index or 0):
            return run(inputs)
        with torch.cuda.device(device):
            return run(inputs)

    return run if device.type == "cpu" else run_on_gpu
