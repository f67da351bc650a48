"""Which TensorRT packages are installed, found without importing them."""

import importlib.metadata
import sys

import torch

from ...system.commands import pip_install
from ..interface import Missing

_OLDEST_TORCH = (2, 14)
_CUDA_OF_DEFAULT_WHEELS = "13"
_PLAIN, _RTX = "torch-tensorrt", "torch-tensorrt-rtx"
_RUNTIMES = {
    _PLAIN: ("tensorrt-cu13-bindings", "tensorrt-cu12-bindings", "tensorrt"),
    _RTX: ("tensorrt-rtx-cu13-bindings", "tensorrt-rtx-cu12-bindings", "tensorrt-rtx"),
}


def is_rtx() -> bool:
    """Whether it is TensorRT for RTX. Both compilers install the same module, which decides as this does."""
    return _version(_RTX) is not None


def _compiler() -> str:
    return _RTX if is_rtx() else _PLAIN


def describe_packages() -> str:
    found = {name: _version(name) for name in (_compiler(), *_RUNTIMES[_compiler()])}
    return ", ".join(f"{name} {version}" for name, version in found.items() if version) or "none"


def missing_packages() -> list[Missing]:
    torch_version = _version("torch") or str(torch.__version__)
    if _release(torch_version) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        return [Missing(f"torch {oldest} or newer (found {torch_version})", "Update ComfyUI's torch.")]
    compiler, fix = _version(_compiler()), _install_command(torch_version)
    if compiler is None:
        return [Missing(_PLAIN, fix)]
    if _release(compiler) != _release(torch_version):
        return [Missing(f"the {_compiler()} for torch {torch_version} (found {compiler})", fix)]
    if not any(map(_version, _RUNTIMES[_compiler()])):
        return [Missing("TensorRT", fix)]
    return []


def _install_command(torch_version: str) -> str:
    """Naming the installed torch makes pip give up rather than replace it."""
    major, minor = _release(torch_version)
    arguments = [f"{_compiler()}=={major}.{minor}.*", f"torch=={torch_version}"]
    cuda = torch.version.cuda
    if cuda is not None and cuda.partition(".")[0] != _CUDA_OF_DEFAULT_WHEELS:
        arguments += ["--extra-index-url", f"https://download.pytorch.org/whl/cu{cuda.replace('.', '')}"]
    if not sys.flags.isolated:
        return pip_install(*arguments)
    # TensorRT comes as source packages, one of which only downloads the real wheel. pip hands them their build tools
    # through PYTHONPATH, which the portable build's Python ignores.
    return f"{pip_install('setuptools', 'wheel', 'wheel-stub')}\n{pip_install('--no-build-isolation', *arguments)}"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _release(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)
