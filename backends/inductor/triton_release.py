"""Which Triton goes with this torch. Inductor uses Triton's private parts, so each torch wants one minor release."""

import importlib.metadata
import platform
import re

import torch

from ...system.commands import pip_install
from ..interface import Missing

_BY_TORCH = {
    "2.8": "3.4",
    "2.9": "3.5",
    "2.10": "3.6",
    "2.11": "3.6",
    "2.12": "3.7",
    "2.13": "3.7",
    "2.14": "3.8",
    "2.16": "3.9",
}
"""For those builds of torch that require no Triton on any system."""
_PACKAGES = ("triton-windows", "triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")


def missing() -> Missing:
    return Missing("Triton", _install_command())


def mismatch() -> list[Missing]:
    wanted = _wanted_release()
    found = next((each.version for name in _PACKAGES for each in importlib.metadata.distributions(name=name)), None)
    if wanted is None or found is None or _minor(found) == wanted:
        return []
    what = f"Triton {wanted}, which torch {_minor(torch.__version__)} is made for (found {found})"
    return [Missing(what, _install_command())]


def _install_command() -> str:
    if platform.system() != "Windows":
        return pip_install(_required_by_torch() or "triton")
    if (wanted := _wanted_release()) is None:
        return pip_install("--upgrade", "triton-windows")
    # The Windows port follows torch by some weeks. Until then this gives the release before.
    major, minor = wanted.split(".")
    return pip_install("--upgrade", f"triton-windows < {major}.{int(minor) + 1}")


def _wanted_release() -> str | None:
    return _minor(_required_by_torch()) or _BY_TORCH.get(_minor(torch.__version__))


def _required_by_torch() -> str:
    requirements = (line.split(";")[0].strip() for line in importlib.metadata.requires("torch") or ())
    return next((requirement for requirement in requirements if "triton" in requirement), "")


def _minor(version: str) -> str:
    return match[0] if (match := re.search(r"\d+\.\d+", version)) else ""
