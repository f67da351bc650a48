"""Which TensorRT packages are installed, found without importing them."""

import importlib.metadata
import sys

import torch

from ..interface import Missing

_OLDEST_TORCH = (2, 14)
_CUDA_OF_DEFAULT_WHEELS = "13"
_RUNTIMES = ("tensorrt-cu13-bindings", "tensorrt-cu12-bindings", "tensorrt")


def describe_packages() -> str:
    found = {name: _version(name) for name in ("torch-tensorrt", *_RUNTIMES)}
    return ", ".join(f"{name} {version}" for name, version in found.items() if version) or "none"


def missing_packages() -> list[Missing]:
    torch_version = _version("torch") or str(torch.__version__)
    if _release(torch_version) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        return [Missing(f"torch {oldest} or newer (found {torch_version})", "Update ComfyUI's torch.")]
    compiler, fix = _version("torch-tensorrt"), _install_command(torch_version)
    if compiler is None:
        return [Missing("torch-tensorrt", fix)]
    if _release(compiler) != _release(torch_version):
        return [Missing(f"the torch-tensorrt for torch {torch_version} (found {compiler})", fix)]
    if not any(map(_version, _RUNTIMES)):
        return [Missing("TensorRT", fix)]
    return []


def _install_command(torch_version: str) -> str:
    """Naming the installed torch makes pip give up rather than replace it."""
    major, minor = _release(torch_version)
    command = f'"{sys.executable}" -m pip install "torch-tensorrt=={major}.{minor}.*" "torch=={torch_version}"'
    cuda = torch.version.cuda
    if cuda is None or cuda.partition(".")[0] == _CUDA_OF_DEFAULT_WHEELS:
        return command
    return f"{command} --extra-index-url https://download.pytorch.org/whl/cu{cuda.replace('.', '')}"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _release(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)
