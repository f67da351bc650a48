"""Calls into a shared library of C++ kernels. Plain C entry points need no Python headers and release the GIL."""

import _ctypes
import ctypes
import sys
import weakref
from collections.abc import Callable
from pathlib import Path

import torch

if sys.platform == "win32":
    _unload = _ctypes.FreeLibrary
else:
    _unload = _ctypes.dlclose

Argument = torch.Tensor | int | float | None


def _to_c(argument: Argument) -> object:
    if isinstance(argument, torch.Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return None if argument is None else ctypes.c_int64(argument)


class Library:
    """Every entry point returns null, or the message of the exception that it caught."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path.resolve()))
        # ctypes never unloads a library. Each entry point keeps this one alive.
        weakref.finalize(self._library, _unload, self._library._handle).atexit = False

    def function(self, name: str) -> Callable[..., None]:
        entry = self._library[name]
        entry.restype = ctypes.c_char_p

        def call(*arguments: Argument) -> None:
            if error := entry(*map(_to_c, arguments)):
                raise RuntimeError(f"{name}: {error.decode(errors='replace')}")

        return call
