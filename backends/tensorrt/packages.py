"""Which TensorRT packages are installed, found without importing them."""

import importlib.metadata
import sys

import torch

from ...system.commands import pip_install
from ..interface import Missing

_OLDEST_TORCH = (2, 14)
_CUDA_OF_DEFAULT_WHEELS = "13"
PLAIN, RTX = "torch-tensorrt", "torch-tensorrt-rtx"
_RUNTIMES = {
    PLAIN: ("tensorrt-cu13-bindings", "tensorrt-cu12-bindings", "tensorrt"),
    RTX: ("tensorrt-rtx-cu13-bindings", "tensorrt-rtx-cu12-bindings", "tensorrt-rtx"),
}


def installed_compiler() -> str | None:
    """Both install the same module, which takes itself for the RTX edition whenever that one is there."""
    return next((name for name in (RTX, PLAIN) if _version(name)), None)


def is_rtx() -> bool:
    return installed_compiler() == RTX


def describe_packages() -> str:
    compiler = installed_compiler() or PLAIN
    found = {name: _version(name) for name in (compiler, *_RUNTIMES[compiler])}
    return ", ".join(f"{name} {version}" for name, version in found.items() if version) or "none"


def missing_packages(compiler: str) -> list[Missing]:
    torch_version = _version("torch") or str(torch.__version__)
    if _release(torch_version) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        return [Missing(f"torch {oldest} or newer (found {torch_version})", "Update ComfyUI's torch.")]
    found, fix = _version(compiler), _install_command(compiler, torch_version)
    if found is None:
        return [Missing(compiler, fix)]
    if _release(found) != _release(torch_version):
        return [Missing(f"the {compiler} for torch {torch_version} (found {found})", fix)]
    if not any(map(_version, _RUNTIMES[compiler])):
        return [Missing("TensorRT", fix)]
    return []


def _install_command(compiler: str, torch_version: str) -> str:
    """Naming the installed torch makes pip give up rather than replace it."""
    major, minor = _release(torch_version)
    arguments = [f"{compiler}=={major}.{minor}.*", f"torch=={torch_version}"]
    cuda = torch.version.cuda
    if cuda is not None and cuda.partition(".")[0] != _CUDA_OF_DEFAULT_WHEELS:
        arguments += ["--extra-index-url", f"https://download.pytorch.org/whl/cu{cuda.replace('.', '')}"]
    if not sys.flags.isolated:
        return pip_install(*arguments)
    # TensorRT comes as source packages, and in the plain edition one only downloads the real wheel. pip hands them
    # their build tools through PYTHONPATH, which the portable build's Python ignores.
    tools = ["setuptools", "wheel", *["wheel-stub"] * (compiler == PLAIN)]
    return f"{pip_install(*tools)}\n{pip_install('--no-build-isolation', *arguments)}"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _release(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)
