"""Compiles C++ with Inductor's compiler and flags, in the background, so that it overlaps with lowering the graph."""

import hashlib
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch._inductor import cpp_builder
from torch._inductor.codecache import write_atomic
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.runtime.cache_dir_utils import cache_dir

from ...system import patient_files

_QUIET = "-w"  # torch's headers give thousands of warnings, which take time and would bury an error

_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>\n"

_STEPS = Path(__file__).parent / "cpu" / "kernels" / "steps.h"

_PREAMBLE = """#include <cstring>
#include <string>

static inline double kiln_double(int64_t word) {
  double value;
  std::memcpy(&value, &word, sizeof value);
  return value;
}

// An exception that reached ctypes would end the process.
template <typename Body>
static const char* message_of_failure(const char* kernel, Body body) {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = std::string(kernel) + ": " + error.what();
    return message.c_str();
  }
}
"""


class Compiler(ThreadPoolExecutor):
    """Leaving its `with` block waits for every compilation. Results are kept in Inductor's cache folder."""

    def standalone_library(self, files: Mapping[str, str], main: str, flags: Sequence[str]) -> Future[Path]:
        """For sources that need nothing from torch but its OpenMP runtime."""
        return self._start(files, main, "library", cpp_builder.CppTorchOptions(extra_flags=[*flags, _QUIET]))

    def prefix_header(self) -> Future[Path] | None:
        """Precompiles the header of Inductor's kernels, which takes longer to read than they take to compile."""
        if sys.platform == "win32":  # Inductor's builder cannot
            return None
        options = cpp_builder.CppTorchOptions(pick_vec_isa(), precompiling=True, extra_flags=[_QUIET])
        return self._start({"prefix.h": _PREFIX}, "prefix.h", "prefix.h", options)

    def fused_library(self, kernels: str, header: Future[Path] | None) -> Future[Path]:
        options = cpp_builder.CppTorchOptions(pick_vec_isa(), extra_flags=[_QUIET])
        # Some toolchains, such as conda's clang, add linker flags that make precompiling fail. It only saves time.
        if header is not None and header.exception() is None:
            compiled = header.result()
            options.precompiled_header = f"../{compiled.parent.name}/{compiled.stem}"
        source = _PREFIX + _STEPS.read_text(encoding="utf-8") + _PREAMBLE + kernels
        return self._start({"fused.cpp": source}, "fused.cpp", "library", options)

    def _start(
        self, files: Mapping[str, str], main: str, stem: str, options: cpp_builder.BuildOptionsBase
    ) -> Future[Path]:
        # Inductor's settings belong to this thread. Names are relative since its command lines quote no paths.
        final = cpp_builder.CppBuilder(stem, main, options)
        compiler = cpp_builder.get_compiler_version_info(options.get_compiler())
        identity = repr((final.get_command_line(), files, torch.__version__, compiler))
        folder = Path(cache_dir(), "kiln", hashlib.sha256(identity.encode()).hexdigest()[:24])
        draft = cpp_builder.CppBuilder(f"draft{os.getpid()}", main, options)
        return self.submit(_compile, draft, files, folder / final.get_target_file_path())


def copy_library(built: Path, folder: Path, stem: str) -> str:
    """Into an artifact's folder. Returns its name there."""
    return shutil.copyfile(built, folder / (stem + built.suffix)).name


def _compile(draft: cpp_builder.CppBuilder, files: Mapping[str, str], target: Path) -> Path:
    if not target.exists():
        for name, text in files.items():
            if not target.with_name(name).exists():  # clang rejects a precompiled header whose source is newer
                write_atomic(str(target.with_name(name)), text, make_dirs=True, encode_utf_8=True)
        cpp_builder.run_compile_cmd(draft.get_command_line(), str(target.parent))
        patient_files.replace(target.with_name(draft.get_target_file_path()), target)
    return target
