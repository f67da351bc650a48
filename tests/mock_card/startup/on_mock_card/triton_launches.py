"""Computes a Triton kernel's values when the driver launches it."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p

from . import driver
from .triton_cubins import ir_path


@ctypes.CFUNCTYPE(c_int, c_char_p, c_uint64, POINTER(c_uint), POINTER(c_void_p), c_void_p)
def launch(name, digest, grid, pointers, stream):
    name = name.decode()

    def bind():
        nonlocal work
        kernel = _kernel(digest)
        # The launcher's grid and arguments are gone by the time of a replay.
        work = functools.partial(kernel.run, tuple(grid[:3]), kernel.read_arguments(pointers))

    work = None
    return driver.as_kernel(name, bind) or driver.run_or_capture(stream, name, work)


@functools.cache
def _kernel(digest):
    from .ttir_interpreter import Kernel  # SciPy is slow to import.

    return Kernel(ir_path(digest).read_text(encoding="utf-8"))
