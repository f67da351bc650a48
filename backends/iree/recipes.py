"""The ladder of recipes for each kind of target, fastest first."""

import functools
from dataclasses import replace

from ..interface import Recipe

_recipe = functools.partial(Recipe, calls_back=False)

KERNELS = _recipe("kernels", share=2)
"""Kiln's own CPU kernels for attention, linear layers and convolutions."""
UNFUSED = _recipe("unfused", dynamic=False)
"""Attention as two matrix products, for GPUs on which IREE cannot lower its attention op."""
PORTABLE = _recipe("portable", dynamic=False)
"""Only what every Vulkan card has, whichever family was named. IREE's matrix-core code for SPIR-V is brittle."""

_TILED = _recipe("tiled", ("--iree-opt-data-tiling", "--iree-llvmcpu-enable-ukernels=all"))
# Aggressive fusion, which O2 turns on, miscompiles a ResBlock with symbolic sizes.
_OPTIMIZED = _recipe(
    "optimized", ("--iree-opt-level=O3", "--iree-dispatch-creation-enable-aggressive-fusion=false"), share=2
)
_PLAIN = _recipe("plain", dynamic=False)

LADDERS = {
    "cpu": (KERNELS, _TILED, _PLAIN),
    "cuda": (replace(_OPTIMIZED, dynamic=False), _PLAIN, UNFUSED),  # symbolic sizes give NaN there
    "hip": (_OPTIMIZED, _PLAIN, UNFUSED),
    "vulkan": (_recipe("default"), PORTABLE),  # O3 gives wrong attention in SPIR-V
}
