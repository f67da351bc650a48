"""The server's half of the TensorRT backend. Only `load` imports TensorRT, and nothing here imports torch-tensorrt."""

import functools
import platform
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ...contract.card import describe_card
from ..interface import Backend, Handle, Missing, Program, Recipe
from ..source import source_digest
from .gpu import describe_gpu, is_nvidia, require_support, uses_rtx, workspace_limit
from .packages import PLAIN, RTX, describe_packages, missing_packages

RECIPES = (
    # Side streams keep several layers' activations alive at once.
    Recipe("fused", ("max_aux_streams=0",), share=2.0, calls_back=False),
    # For attention that TensorRT's own layer refuses. Its scores would be huge at the top of a size range.
    Recipe("decomposed", ("max_aux_streams=0", "decompose_attention=True"), dynamic=False, calls_back=False),
    Recipe("plain", dynamic=False, calls_back=False),
)
LADDERS = {"cuda": RECIPES}


class TensorRTBackend:
    def __init__(self) -> None:
        self._largest_scratch: dict[torch.device, int] = {}

    def recipes(self, device: torch.device, target: str | None = None) -> Sequence[Recipe]:
        require_support(device, target)
        return [replace(recipe, builds_without_card=bool(target) or uses_rtx(device)) for recipe in RECIPES]

    def probe(self, device: torch.device, recipe: str) -> list[Missing]:
        return missing_packages(RTX if uses_rtx(device) else PLAIN)

    def toolchain(self, device: torch.device) -> str:
        return describe_packages()

    def key_parts(self, device: torch.device, target: str | None = None) -> dict[str, str]:
        return {
            "tensorrt backend": source_digest("tensorrt"),
            "tensorrt": describe_packages(),
            "system": f"{platform.system()} {platform.machine()}",
            "gpu": describe_gpu(device, target),
        }

    def load(self, folder: Path, handle: Handle, device: torch.device) -> Program:
        from .engine import Engine

        return Engine(folder, handle, device, on_scratch=functools.partial(self._note_scratch, device))

    def workspace_bytes(self, device: torch.device) -> int:
        """An engine's scratch holds its activations too, so it can pass the limit that its kernels were given."""
        limit = workspace_limit(describe_card(device)) if is_nvidia(device) else 0
        return max(limit, self._largest_scratch.get(device, 0))

    def release_memory(self) -> None:
        """Engines hold no scratch between calls."""

    def _note_scratch(self, device: torch.device, size: int) -> None:
        self._largest_scratch[device] = max(size, self._largest_scratch.get(device, 0))


BACKEND: Backend = TensorRTBackend()
