"""Calls into a shared library of C++ kernels. Plain C entry points need no Python headers and release the GIL."""

import _ctypes
import ctypes
import operator
import struct
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

if sys.platform == "win32":
    _unload = _ctypes.FreeLibrary
else:
    _unload = _ctypes.dlclose

MOST_WORDS = 1024
"""Of an entry point in a table, as in `steps.h`."""

_TO_WORD: dict[str, Callable[[Any], Any]] = {"p": operator.methodcaller("data_ptr"), "i": operator.index, "f": float}


def pack_words(words: Sequence[int | float]) -> bytes:
    return struct.pack("".join("d" if isinstance(word, float) else "q" for word in words), *words)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def kernel_error(message: bytes) -> RuntimeError:
    return RuntimeError(message.decode(errors="replace"))


def step_runner(library: ctypes.CDLL) -> Callable[[bytes, bytes], bytes | None]:
    """`kiln_run_steps` of `steps.h`."""
    runner = library["kiln_run_steps"]
    runner.restype = ctypes.c_char_p
    return runner


def open_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path.resolve()))
    # ctypes never unloads a library. Each entry point keeps this one alive.
    weakref.finalize(library, _unload, library._handle).atexit = False
    return library


class Entry:
    """One of Inductor's kernels. `kinds` has a letter for each parameter: `p`ointer, `i`nteger or `f`loat."""

    def __init__(self, library: ctypes.CDLL, name: str, kinds: str) -> None:
        self._function, self._kinds = library[name], kinds
        self._function.restype = ctypes.c_char_p
        self.address = address_of(self._function)

    def words(self, arguments: Sequence[Any]) -> list[Any]:
        return [_TO_WORD[kind](argument) for kind, argument in zip(self._kinds, arguments, strict=True)]

    def __call__(self, *arguments: Any) -> None:
        if message := self._function(pack_words(self.words(arguments))):
            raise kernel_error(message)
