"""What Kiln knows of particular architectures. Most of it spares a build for each block, or for each call."""

import sys
from typing import Any

from torch import nn

from ...contract.chunk_state import BY_THREAD
from ...contract.packs import SPAN_SCRATCH

SCRATCH_ATTRIBUTES = frozenset({*SPAN_SCRATCH, BY_THREAD})
"""No settings of a module. The last travels with the call's arguments."""


def equivalent_settings(module: nn.Module) -> dict[str, Any]:
    """Values with which the module computes the same as with its own, and which equal blocks have in common."""
    own, cls = vars(module), type(module)
    if BY_THREAD in own:
        return {BY_THREAD: {}}
    if cls.__module__.startswith("spandrel") and cls.__name__ == "Adaptive_Spatial_Attention":
        # DAT shifts the windows of every fourth block, and every other group starts two blocks later.
        return {"rg_idx": 0, "b_idx": (own["b_idx"] + 2 * own["rg_idx"]) % 4}
    return {}


def does_nothing(module: nn.Module) -> bool:
    """Each block of an upscaler has another rate of dropped paths, which counts only in training."""
    return (
        type(module).__name__ == "DropPath" and type(module).__module__.startswith("spandrel") and not module.training
    )


def upscaler_classes() -> tuple[type, ...]:
    """Of what is on an upscaler's wire. Empty where ComfyUI could not import spandrel."""
    return (spandrel.ImageModelDescriptor,) if (spandrel := sys.modules.get("spandrel")) else ()
