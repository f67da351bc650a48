"""Launches kernels on any stream, also where torch's own launcher cannot.

Up to torch 2.9 it reads the stream's handle as a C `long`, which has 32 bits on Windows. Only the default stream,
whose handle is 0, is sure to fit, and a CUDA graph is recorded on another.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

Launch = Callable[..., None]

_WARP = 32
_C_TYPES: dict[str, Any] = {
    "O": ctypes.c_void_p,
    "b": ctypes.c_int8,
    "h": ctypes.c_int16,
    "i": ctypes.c_int32,
    "l": ctypes.c_int64,
    "B": ctypes.c_uint8,
    "H": ctypes.c_uint16,
    "I": ctypes.c_uint32,
    "K": ctypes.c_uint64,
    "f": ctypes.c_float,
    "d": ctypes.c_double,
}
"""By the letters of torch's launcher."""
_LAUNCH_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3)


def for_any_stream(torchs_launch: Launch) -> Launch:
    return functools.partial(_launch, torchs_launch) if _cuts_handles_short() else torchs_launch


def _cuts_handles_short() -> bool:
    return sys.platform == "win32" and torch.__version__ < "2.10"


@functools.cache
def _launch_kernel() -> Callable[..., int]:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    return ctypes.cast(driver.cuLaunchKernel, _LAUNCH_KERNEL)


def _launch(
    torchs_launch: Launch,
    function: int,
    x: int,
    y: int,
    z: int,
    warps: int,
    shared_bytes: int,
    kinds: str,
    arguments: Sequence[int | float | None],
    stream: int,
) -> None:
    """The driver is called directly only on a side stream, since torch's launcher is compiled code."""
    if not stream:
        torchs_launch(function, x, y, z, warps, shared_bytes, kinds, arguments, stream)
    elif x * y * z:
        values = [_C_TYPES[kind](argument) for kind, argument in zip(kinds, arguments, strict=True)]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        if error := _launch_kernel()(function, x, y, z, warps * _WARP, 1, 1, shared_bytes, stream, addresses, None):
            raise RuntimeError(f"CUDA driver error: cuLaunchKernel returned {error}")
