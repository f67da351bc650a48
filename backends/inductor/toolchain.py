"""Finds what a build needs by looking at files only, and says how to install what is missing."""

import importlib.util
import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from ...system.commands import python_command
from ..interface import Missing, UnsupportedError
from . import triton_release

_LINUX_PACKAGES = {
    "apt-get": ("apt-get install", "g++", "python{version}-dev"),
    "dnf": ("dnf install", "gcc-c++", "python{version}-devel"),
    "zypper": ("zypper install", "gcc-c++", "python3-devel"),
    "pacman": ("pacman -S", "gcc", "python"),
}
"""By package manager: its command, the compiler's package and the package of Python's headers."""
_OLDEST_NVIDIA = 7
"""The compute capability below which Inductor refuses to use Triton."""

_Tool = tuple[Callable[[], Path | None], Callable[[], Missing]]
"""How to find one, and what to say if it is not found."""


def require_card_for_triton(device: torch.device) -> None:
    if torch.version.hip is None and torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(device)
        if gpu.major < _OLDEST_NVIDIA:
            raise UnsupportedError(f"Triton needs a card from the RTX 20 or GTX 16 series on, not a {gpu.name}")


def mismatches(device: torch.device) -> list[Missing]:
    return triton_release.mismatch() if device.type == "cuda" and _find_triton() else []


def missing_tools(device: torch.device, recipe: str) -> list[Missing]:
    return [explain() for find, explain in _tools(device, recipe) if find() is None]


def missing_for_tuning() -> list[Missing]:
    """Kernels are timed through Triton's driver."""
    lacks = (explain() for find, explain in _tools_of_tritons_driver() if find() is None)
    return [replace(lack, what=f"{lack.what} for effort=high") for lack in lacks]


def describe(device: torch.device) -> str:
    return "; ".join(_fingerprint(find()) for find, _ in _tools(device, "aoti"))  # it needs all that `wrapper` does


def _tools(device: torch.device, recipe: str) -> list[_Tool]:
    compiler = (_find_compiler, _missing_compiler)
    if device.type == "cpu":
        return [compiler]
    tools: list[_Tool] = [(_find_triton, triton_release.missing)]
    if recipe != "wrapper" or torch.version.hip:
        tools += _tools_of_tritons_driver()
    return tools if recipe == "wrapper" else [*tools, compiler, (_find_gpu_toolkit, _missing_gpu_toolkit)]


def _tools_of_tritons_driver() -> list[_Tool]:
    """It builds a small extension module, in C, when it starts. For NVIDIA, `wrapper` does not start it."""
    headers = (_find_python_header, _missing_python_headers)
    if platform.system() == "Windows":  # triton-windows brings its own compiler
        return [headers, (_find_python_library, _missing_python_library)]
    return [headers, (_find_c_compiler, _missing_c_compiler)]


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


def _python_library_name() -> str:
    return f"python{sysconfig.get_python_version().replace('.', '')}.lib"


def _find_python_library() -> Path | None:
    """Where triton-windows looks. Its own compiler, which it takes unless it is shown another, brings a substitute."""
    name = _python_library_name()
    places = [Path(home, "libs", name) for home in (sys.exec_prefix, sys.base_exec_prefix)]
    if (triton := _find_triton()) and not (torch.version.hip or {"CC", "VCINSTALLDIR"} & set(os.environ)):
        places.append((triton.parent / "runtime" / "tcc" / "lib" / name).with_suffix(".def"))
    return next(filter(Path.is_file, places), None)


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
    install, compiler, headers = _LINUX_PACKAGES[next(filter(shutil.which, _LINUX_PACKAGES), "apt-get")]
    # A container's root has no sudo.
    return f"sudo {install}" if shutil.which("sudo") else install, compiler, headers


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
            '--add Microsoft.VisualStudio.Workload.VCTools"\n'
            "Then start ComfyUI from the x64 Native Tools Command Prompt.",
        )
    if platform.system() == "Darwin":
        return Missing("a C++ compiler (clang++)", "xcode-select --install")
    install, compiler, _ = _linux_packages()
    return Missing("a C++ compiler (g++)", f"{install} {compiler}")


def _missing_c_compiler() -> Missing:
    if "CC" in os.environ:
        return Missing(f"the C compiler that CC names ({os.environ['CC']})", "set CC to a compiler's path, or unset it")
    return Missing("a C compiler (gcc)", f"{_linux_packages()[0]} gcc")


def _missing_python_headers() -> Missing:
    if platform.system() == "Windows":
        fix = _copy_from_a_full_python()
    else:
        install, _, headers = _linux_packages()
        fix = f"{install} {headers.format(version=sysconfig.get_python_version())}"
    return Missing("Python's headers (Python.h)", fix)


def _missing_python_library() -> Missing:
    return Missing(f"Python's import library (libs/{_python_library_name()})", _copy_from_a_full_python())


def _copy_from_a_full_python() -> str:
    """The portable build's Python comes without the two folders. Any release of the same minor version has them."""
    version = sysconfig.get_python_version()
    name = f"Python{version.replace('.', '')}"
    for_user = Path(os.environ.get("LOCALAPPDATA", ""), "Programs", "Python", name)
    homes = (for_user, Path(os.environ.get("PROGRAMFILES", ""), name))
    source = next((home for home in homes if (home / "include" / "Python.h").is_file()), None)
    steps = [] if source else [f"winget install --exact --id Python.Python.{version} --scope user"]
    copy = "import shutil, sys; shutil.copytree(*sys.argv[1:], dirs_exist_ok=True)"
    for folder in ("include", "libs"):
        steps.append(python_command("-c", copy, (source or for_user) / folder, Path(sys.base_prefix, folder)))
    return "\n".join(steps)


def _missing_gpu_toolkit() -> Missing:
    if torch.version.hip:
        return Missing("ROCm (hipcc)", f"install ROCm {torch.version.hip} and set ROCM_HOME to its folder")
    version = torch.version.cuda or ""
    if platform.system() == "Windows":
        fix = f"winget install Nvidia.CUDA --version {version}"
    else:
        install = _linux_packages()[0]
        fix = f"Set CUDA_HOME, or add NVIDIA's repository and run:\n{install} cuda-toolkit-{version.replace('.', '-')}"
    return Missing("the CUDA Toolkit (nvcc)", fix)
