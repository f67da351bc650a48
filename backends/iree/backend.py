"""The server's half of the IREE backend. Only `load` imports IREE, and then only its runtime."""

import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

import torch

from ...system.commands import pip_install
from ..interface import Backend, Handle, Missing, Program, Recipe
from ..source import source_digest
from .recipes import LADDERS
from .targets import find_target
from .workspace import WORKSPACE

_PACKAGES = ("iree-base-compiler", "iree-base-runtime")
_OLDEST_RELEASE = (3, 14)


def _versions() -> dict[str, str]:
    """Of the packages that are installed."""
    return {
        package: found.version
        for package in _PACKAGES
        for found in list(importlib.metadata.distributions(name=package))[:1]
    }


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


class IreeBackend:
    def recipes(self, device: torch.device, target: str | None = None) -> Sequence[Recipe]:
        return LADDERS[find_target(device, target).kind]

    def probe(self, device: torch.device, recipe: str) -> list[Missing]:
        oldest = ".".join(map(str, _OLDEST_RELEASE))
        fix = pip_install("--upgrade", *(f"{name} >= {oldest}" for name in _PACKAGES))
        versions = _versions()
        if absent := [name for name in _PACKAGES if name not in versions]:
            return [Missing(f"IREE ({' and '.join(absent)})", fix)]
        releases = set(map(_release, versions.values()))
        if len(releases) > 1 or min(releases) < _OLDEST_RELEASE:
            wanted = f"IREE's compiler and runtime from one release, {oldest} or newer"
            return [Missing(f"{wanted} (found {self.toolchain(device)})", fix)]
        return []

    def toolchain(self, device: torch.device) -> str:
        return ", ".join(f"{name} {version}" for name, version in _versions().items()) or "none"

    def key_parts(self, device: torch.device, target: str | None = None) -> dict[str, str]:
        return {
            "iree backend": source_digest("iree"),
            "iree": self.toolchain(device),
            "target": find_target(device, target).describe(),
        }

    def load(self, folder: Path, handle: Handle, device: torch.device) -> Program:
        from .program import LoadedProgram

        return LoadedProgram(folder, handle, device)

    def workspace_bytes(self, device: torch.device) -> int:
        return WORKSPACE.peak_bytes(device)

    def release_memory(self) -> None:
        WORKSPACE.release()


BACKEND: Backend = IreeBackend()
