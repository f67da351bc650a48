"""The seeded models, by name.

The test models have one resolution and one width, because every distinct block costs a compile.
"""

from dataclasses import dataclass

from .flux import POOLED_WIDTH, Flux
from .unet import Level, UNet


@dataclass(frozen=True)
class SeededModel:
    """An architecture, the dtype that its checkpoints are published in, and the settings it is sampled with."""

    architecture: UNet | Flux
    dtype: str = "fp16"
    tokens: int = 77
    pooled_width: int = 0
    cfg: float = 4.0


def _sd15(*levels: Level, middle_depth: int = 0) -> SeededModel:
    return SeededModel(UNet(levels, middle_depth, context_width=768))


def _flux(single_blocks: int, tokens: int) -> SeededModel:
    return SeededModel(Flux(1, single_blocks), dtype="bf16", tokens=tokens, pooled_width=POOLED_WIDTH, cfg=1.0)


MODELS = {
    "sd15": _sd15(Level(320, (1,), (1, 1)), middle_depth=1),
    # For what one level cannot show: resampling, a change of width, FreeU.
    "sd15-two-levels": _sd15(Level(320, (1,), (1, 1)), Level(640, (0,), (0, 0))),
    # ComfyUI knows SDXL by its list of transformer depths. This is the lightest that it accepts, KOALA's.
    "sdxl": SeededModel(
        UNet((Level(320, (0, 2, 5), (0, 0, 0, 1)),), middle_depth=0, context_width=2048, label_width=2816),
        pooled_width=1280,
    ),
    "flux": _flux(single_blocks=1, tokens=32),
    "sd15-full": _sd15(
        Level(320, (1, 1), (1, 1, 1)),
        Level(640, (1, 1), (1, 1, 1)),
        Level(1280, (1, 1), (1, 1, 1)),
        Level(1280, (0, 0), (0, 0, 0)),
        middle_depth=1,
    ),
    "flux-slice": _flux(single_blocks=2, tokens=256),
}
