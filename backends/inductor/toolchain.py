"""Finds what a build needs by looking at files only, and says how to install what is missing."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch

from ..interface import Missing

_LINUX_PACKAGES = {
    "apt-get": ("sudo apt-get install", "g++", "python{version}-dev"),
    "dnf": ("sudo dnf install", "gcc-c++", "python{version}-devel"),
    "zypper": ("sudo zypper install", "gcc-c++", "python3-devel"),
    "pacman": ("sudo pacman -S", "gcc", "python"),
}
"""By package manager: its command, the compiler's package and the package of Python's headers."""


def missing_tools(device: torch.device, recipe: str) -> list[Missing]:
    return [explain() for find, explain in _tools(device, recipe) if find() is None]


def describe(device: torch.device) -> str:
    return "; ".join(_fingerprint(find()) for find, _ in _tools(device, "aoti"))  # it needs all that `wrapper` does


def _tools(device: torch.device, recipe: str) -> list[tuple[Callable[[], Path | None], Callable[[], Missing]]]:
    compiler = (_find_compiler, _missing_compiler)
    if device.type == "cpu":
        return [compiler]
    # Triton builds a small extension module for the GPU's driver, in C, when it starts.
    triton = [(_find_triton, _missing_triton), (_find_python_header, _missing_python_headers)]
    if platform.system() != "Windows":  # triton-windows brings its own compiler
        triton.append((_find_c_compiler, _missing_c_compiler))
    return triton if recipe == "wrapper" else [*triton, compiler, (_find_gpu_toolkit, _missing_gpu_toolkit)]


def _fingerprint(tool: Path | None) -> str:
    if tool is None:
        return "none"
    status = tool.stat()
    return f"{tool.resolve().name} {status.st_size} {status.st_mtime_ns}"


def _which(program: str, folder: Path | None = None) -> Path | None:
    found = shutil.which(program, path=folder)
    return Path(found) if found else None


def _compiler_name() -> str:
    """The one that Inductor will run."""
    return os.environ.get("CXX", {"Windows": "cl", "Darwin": "clang++"}.get(platform.system(), "g++"))


def _find_compiler() -> Path | None:
    return _which(_compiler_name())


def _find_c_compiler() -> Path | None:
    return _which(os.environ["CC"]) if "CC" in os.environ else _which("gcc") or _which("clang")


def _find_python_header() -> Path | None:
    header = Path(sysconfig.get_path("include"), "Python.h")
    return header if header.is_file() else None


def _find_gpu_toolkit() -> Path | None:
    if torch.version.hip:
        program, variables, usual_home = "hipcc", ("ROCM_HOME", "ROCM_PATH"), "/opt/rocm"
    else:
        program, variables, usual_home = "nvcc", ("CUDA_HOME", "CUDA_PATH"), "/usr/local/cuda"
    if home := next(filter(None, map(os.environ.get, variables)), None):
        return _which(program, Path(home, "bin"))
    return _which(program) or _which(program, Path(usual_home, "bin"))


def _find_triton() -> Path | None:
    spec = importlib.util.find_spec("triton")
    return Path(spec.origin) if spec and spec.origin else None


def _linux_packages() -> tuple[str, str, str]:
    return _LINUX_PACKAGES[next(filter(shutil.which, _LINUX_PACKAGES), "apt-get")]


def _missing_compiler() -> Missing:
    if "CXX" in os.environ:
        return Missing(
            f"the C++ compiler that CXX names ({_compiler_name()})",
            "set CXX to the path of one compiler, without arguments, or unset it",
        )
    if platform.system() == "Windows":
        return Missing(
            "the MSVC C++ compiler (cl)",
            'winget install Microsoft.VisualStudio.2022.BuildTools --override "--passive --includeRecommended '
            '--add Microsoft.VisualStudio.Workload.VCTools", '
            "then start ComfyUI from the x64 Native Tools Command Prompt",
        )
    if platform.system() == "Darwin":
        return Missing("a C++ compiler (clang++)", "xcode-select --install")
    install, compiler, _ = _linux_packages()
    return Missing("a C++ compiler (g++)", f"{install} {compiler}")


def _missing_c_compiler() -> Missing:
    if "CC" in os.environ:
        return Missing(f"the C compiler that CC names ({os.environ['CC']})", "set CC to a compiler's path, or unset it")
    return Missing("a C compiler (gcc), which Triton needs", f"{_linux_packages()[0]} gcc")


def _missing_python_headers() -> Missing:
    version = sysconfig.get_python_version()
    if platform.system() == "Windows":
        fix = (
            f"winget install Python.Python.{version}, then copy its include and libs folders "
            f"into {Path(sys.executable).parent}"
        )
    else:
        install, _, headers = _linux_packages()
        fix = f"{install} {headers.format(version=version)}"
    return Missing("Python's headers (Python.h)", fix)


def _missing_gpu_toolkit() -> Missing:
    if torch.version.hip:
        return Missing("ROCm (hipcc)", f"install ROCm {torch.version.hip} and set ROCM_HOME to its folder")
    version = torch.version.cuda or ""
    if platform.system() == "Windows":
        fix = f"winget install Nvidia.CUDA --version {version}"
    else:
        install = _linux_packages()[0]
        fix = f"{install} cuda-toolkit-{version.replace('.', '-')} (from NVIDIA's repository), or set CUDA_HOME"
    return Missing("the CUDA Toolkit (nvcc)", fix)


def _missing_triton() -> Missing:
    package = "triton-windows" if platform.system() == "Windows" else _triton_required_by_torch()
    return Missing("Triton", f'"{sys.executable}" -m pip install "{package}"')


def _triton_required_by_torch() -> str:
    requirements = (line.split(";")[0].strip() for line in importlib.metadata.requires("torch") or ())
    return next((requirement for requirement in requirements if "triton" in requirement), "triton")
