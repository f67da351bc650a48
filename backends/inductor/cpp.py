"""Compiles C++ into a shared library with Inductor's compiler, flags and precompiled header."""

import shutil
from pathlib import Path

from torch._inductor.codecache import CppCodeCache

PREFIX_HEADER = "torch/csrc/inductor/cpp_prefix.h"

_PREAMBLE = f"""#include <{PREFIX_HEADER}>
#include <string>

#ifdef _WIN32
#define KILN_ENTRY extern "C" __declspec(dllexport) const char*
#else
#define KILN_ENTRY extern "C" __attribute__((visibility("default"))) const char*
#endif

// An exception that reached ctypes would end the process.
template <typename Body>
static const char* message_of_failure(Body body) {{
  static thread_local std::string message;
  try {{
    body();
    return nullptr;
  }} catch (const std::exception& error) {{
    message = error.what();
    return message.c_str();
  }}
}}
"""


class _KernelCache(CppCodeCache):
    cpp_compile_command_flags = {"include_pytorch": False, "shared": True}  # noqa: RUF012

    @classmethod
    def _get_uncompiled_header(cls, device: str) -> str:
        return PREFIX_HEADER


def compile_library(source: str, folder: Path, stem: str) -> str:
    """Returns the library's file name in `folder`. A process compiles equal sources once."""
    built = Path(_KernelCache.load(_PREAMBLE + source)._name)
    shutil.copyfile(built, folder / (stem + built.suffix))
    return stem + built.suffix
