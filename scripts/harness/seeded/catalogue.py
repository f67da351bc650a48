"""The seeded models, by name.

The test models have one resolution and one width, because every distinct block costs a compile.
"""

from . import classes
from .flux import POOLED_WIDTH, Flux
from .image_models import IMAGE_MODELS
from .model import SeededModel
from .sequence_models import SEQUENCE_MODELS
from .unet import Level, UNet
from .video_models import VIDEO_MODELS


def _sd15(*levels: Level, middle_depth: int = 0) -> SeededModel:
    return SeededModel(UNet(levels, middle_depth, context_width=768))


def _flux(single_blocks: int, tokens: int) -> SeededModel:
    return SeededModel(Flux(1, single_blocks), dtype="bf16", tokens=tokens, pooled_width=POOLED_WIDTH, cfg=1.0)


def _flux2(heads: int, context_width: int) -> SeededModel:
    return SeededModel(classes.flux2(heads, context_width), "bf16", 32, cfg=1.0, latent_node="EmptyFlux2LatentImage")


def _wan(heads: int, hidden_width: int, tokens: int, depth: int = 2) -> SeededModel:
    network = classes.wan(heads, hidden_width, depth)
    return SeededModel(network, tokens=tokens, latent_node="EmptyHunyuanLatentVideo", frames=5)


MODELS = {
    "sd15": _sd15(Level(320, (1,), (1, 1)), middle_depth=1),
    # For what one level cannot show: resampling, a change of width, FreeU.
    "sd15-two-levels": _sd15(Level(320, (1,), (1, 1)), Level(640, (0,), (0, 0))),
    "sd21": SeededModel(UNet((Level(320, (1,), (1, 1)),), 1, context_width=1024, linear_projections=True)),
    # ComfyUI knows SDXL by its list of transformer depths. This is the lightest that it accepts, KOALA's.
    "sdxl": SeededModel(
        UNet((Level(320, (0, 2, 5), (0, 0, 0, 1)),), 0, context_width=2048, label_width=2816, linear_projections=True),
        pooled_width=1280,
    ),
    "flux": _flux(single_blocks=1, tokens=32),
    "sd3": SeededModel(classes.sd3(depth=3), pooled_width=2048),
    # Too narrow for ComfyUI 0.3.75, which assumes 48 heads.
    "flux2": _flux2(heads=4, context_width=1024),
    "wan": _wan(heads=2, hidden_width=1024, tokens=32),
    "qwen-image": SeededModel(classes.QWEN_IMAGE, "bf16", tokens=32, cfg=1.0),
    "z-image": SeededModel(classes.Z_IMAGE, "bf16", tokens=24, cfg=1.0),
    "ltx-video": SeededModel(
        classes.LTX_VIDEO, "bf16", tokens=32, latent_node="EmptyLTXVLatentVideo", frames=17, masks_text=True
    ),
    "lotus": SeededModel(
        UNet((Level(320, (1,), (1, 1)),), 1, context_width=1024, label_width=4, linear_projections=True), cfg=1.0
    ),
    **IMAGE_MODELS,
    **VIDEO_MODELS,
    **SEQUENCE_MODELS,
    "sd15-full": _sd15(
        Level(320, (1, 1), (1, 1, 1)),
        Level(640, (1, 1), (1, 1, 1)),
        Level(1280, (1, 1), (1, 1, 1)),
        Level(1280, (0, 0), (0, 0, 0)),
        middle_depth=1,
    ),
    # KOALA's three levels, at SDXL's full widths.
    "sdxl-slice": SeededModel(
        UNet(
            (Level(320, (0,), (0, 0)), Level(640, (2,), (2, 2)), Level(1280, (5,), (5, 5))),
            0,
            context_width=2048,
            label_width=2816,
            linear_projections=True,
        ),
        pooled_width=1280,
    ),
    "flux-slice": _flux(single_blocks=2, tokens=256),
    "flux2-slice": _flux2(heads=48, context_width=15360),
    # Two blocks of the 1.3B model.
    "wan-slice": _wan(heads=12, hidden_width=8960, tokens=512),
    # So narrow that a step is mostly the host's work, as it is on a fast card.
    "wan-narrow": _wan(heads=1, hidden_width=512, tokens=32, depth=40),
}

# All are full size.
VAES = {"sd15": classes.SD_VAE, "flux": classes.FLUX_VAE, "wan": classes.WAN_VAE}
