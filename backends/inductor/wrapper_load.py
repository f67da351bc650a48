"""Runs Inductor's Python wrapper without Inductor: the names that its header would import are supplied here."""

import importlib.util
import math
from pathlib import Path
from typing import Any

import torch

from ..interface import Handle, Program
from .cpu.calls import NAMESPACE, Kernels
from .library import Library
from .pool import POOL

WRAPPER_FILE = "wrapper.py"
CONSTANTS_FILE = "constants.pt"

_guards: Any = torch._C._dynamo.guards  # part of torch's C core, unlike torch._dynamo


def _assert_tensor_metadata(
    tensor: torch.Tensor | None, size: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, op: str = ""
) -> None:
    """The kernel that follows reads raw memory, so an op must return what its fake promised."""
    if tensor is not None:
        if tensor.dtype != dtype:
            raise TypeError(f"{op} returned {tensor.dtype} instead of {dtype}")
        _guards.assert_size_stride(tensor, size, stride, op)


def wrapper_globals() -> dict[str, Any]:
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
        "reinterpret_tensor": _guards._reinterpret_tensor,
        "assert_tensor_metadata": _assert_tensor_metadata,
        **{name: getattr(_guards, name) for name in dir(_guards) if name.startswith("assert_")},
    }


def load_wrapper(folder: Path, handle: Handle) -> Program:
    spec = importlib.util.spec_from_file_location("kiln_wrapper", folder / WRAPPER_FILE)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot import {folder / WRAPPER_FILE}")
    module = importlib.util.module_from_spec(spec)
    names = vars(module)
    names.update(wrapper_globals())
    if handle["kernels"]:
        library = Library(folder / handle["fused"])
        names.update({name: library.function(name) for name in handle["kernels"]})
    if handle["tuned"]:
        names[NAMESPACE] = Kernels(folder / handle["tuned"])
    if (folder / CONSTANTS_FILE).exists():
        names.update(torch.load(folder / CONSTANTS_FILE, weights_only=True))
    spec.loader.exec_module(module)

    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [output.contiguous() for output in module.call(inputs)]

    return run
