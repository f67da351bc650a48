"""The server's half of the Inductor backend. Nothing here imports Inductor or starts a compiler."""

import platform
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ...contract.card import TARGETS
from ...system.cpu_features import cpu_features
from ..interface import Backend, Handle, Missing, Program, Recipe, UnsupportedError
from ..source import source_digest
from . import processor, toolchain
from .aoti_load import load_aoti
from .flags import GPU_REWRITES, REWRITES
from .pool import POOL
from .wrapper_load import load_wrapper

# Under `deterministic` only pointwise kernels are timed. The max_autotune flags would change reductions untimed.
_GPU_TUNING = (
    "triton.autotune_at_compile_time=true",  # otherwise Inductor would wait for the first call, in the server
    "coordinate_descent_tuning=true",
)
# An older torch has no `deterministic`. It would time reductions too, and the winner would decide the result's bits.
_TUNING = _GPU_TUNING if torch.__version__ >= "2.10" else ()

# Kiln's rewrites choose the layouts in Inductor's place. They count on how NVIDIA's libraries work.
_GPU_FLAGS = (
    () if torch.version.hip else ("layout_optimization=false", *(f"rewrite.{name}=true" for name in GPU_REWRITES))
)

LADDERS = {
    "cpu": (Recipe("wrapper", tuple(f"rewrite.{name}=true" for name in REWRITES), any_batch=True), Recipe("aoti")),
    "cuda": (
        Recipe(
            "wrapper",
            _GPU_FLAGS,
            tuning=_TUNING,
            replayable=True,
            builds_without_card=not torch.version.hip,
            any_batch=True,
        ),
        Recipe("aoti", tuning=_TUNING),
    ),
}
# The other form of GELU is faster only where it is fused.
_DRAFT = Recipe("draft", tuple(f"rewrite.{name}=true" for name in REWRITES if name != "gelu"), any_batch=True)


def _recipes_for(target: str) -> list[Recipe]:
    if target not in TARGETS:
        raise UnsupportedError(f'Inductor cannot build for "{target}". Its targets are {", ".join(TARGETS)}')
    if torch.version.cuda is None:
        raise UnsupportedError(f"Inductor needs a CUDA build of torch to build for {target}, though no card")
    # Tuning times kernels on the card.
    return [replace(recipe, tuning=()) for recipe in LADDERS["cuda"] if recipe.builds_without_card]


def _architecture(device: torch.device) -> str:
    gpu = torch.cuda.get_device_properties(device)
    return str(gpu.gcnArchName) if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


class InductorBackend:
    def recipes(self, device: torch.device, target: str | None = None) -> Sequence[Recipe]:
        if target is not None:
            return _recipes_for(target)
        if device.type not in LADDERS:
            raise UnsupportedError(f"Kiln's Inductor backend serves CPUs and CUDA or ROCm GPUs, not {device.type}")
        if device.type == "cuda":
            toolchain.require_card_for_triton(device)
            # The wrapper launches its kernels through this class, which ROCm's torch lacks up to 2.9.
            if torch.version.hip and not hasattr(torch._C, "_StaticCudaLauncher"):
                return [recipe for recipe in LADDERS["cuda"] if recipe.name != "wrapper"]
        return LADDERS[device.type]

    def draft(self, device: torch.device) -> Recipe | None:
        """On a GPU the gain is in fusing, which a draft leaves out."""
        return _DRAFT if device.type == "cpu" and processor.this_processor().is_x86 else None

    def probe(self, device: torch.device, recipe: str) -> list[Missing]:
        return toolchain.missing_tools(device, recipe)

    def probe_tuning(self) -> list[Missing]:
        return toolchain.missing_for_tuning()

    def advice(self, device: torch.device) -> list[Missing]:
        return toolchain.mismatches(device)

    def toolchain(self, device: torch.device) -> str:
        return toolchain.describe(device)

    def key_parts(self, device: torch.device, target: str | None = None) -> dict[str, str]:
        cpu = processor.this_processor()
        parts = {
            "inductor backend": source_digest("inductor"),
            "system": " ".join([platform.system(), platform.machine(), *platform.libc_ver()]).strip(),
            "python": sysconfig.get_python_version(),
        }
        is_for_gpu = device.type == "cuda" or target is not None
        # A GPU artifact holds host code too, which on x86 is built for any processor.
        if not (is_for_gpu and cpu.is_x86):
            parts["cpu"] = " ".join([cpu.vectors, *(["amd"] if cpu.is_amd else []), *cpu_features()])
        if is_for_gpu:
            parts["gpu"] = target or _architecture(device)
            parts["gpu index"] = str(device.index or 0)  # Inductor writes it into the code
            parts["gpu runtime"] = str(torch.version.hip or torch.version.cuda)
        return parts

    def load(self, folder: Path, handle: Handle, device: torch.device) -> Program:
        return (load_aoti if handle["recipe"] == "aoti" else load_wrapper)(folder, handle, device)

    def workspace_bytes(self, device: torch.device) -> int:
        return 0

    def release_memory(self) -> None:
        POOL.release()


BACKEND: Backend = InductorBackend()
