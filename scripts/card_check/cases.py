"""The models that are timed, at the depths of their published checkpoints, and the workloads."""

from dataclasses import dataclass, replace

from harness import MODELS
from harness.seeded import classes
from harness.seeded.comfy_class import ComfyClass
from harness.seeded.flux import Flux
from harness.seeded.unet import Level, UNet

VAE = "vae"
UNTIMED_STEPS = 3
"""These load the weights, compare artifacts with eager and record CUDA graphs."""


@dataclass(frozen=True)
class Case:
    title: str
    seeded: str
    """The harness's model of the same family, which gives the dtype and the sampler's settings."""
    architecture: UNet | Flux | ComfyClass
    size: int
    steps: int
    weights_gb: float
    working_gb: float
    """An estimate of the VRAM that a step needs beside the weights."""
    tokens: int = 77
    frames: int | None = None
    packing: str | None = None
    """Of its quantised file."""
    precision: str = "model"
    """Kiln's. Eager keeps the model's own."""

    @property
    def label(self) -> str:
        return f"{self.title}, {self.size}×{self.size}" + (f"×{self.frames}" if self.frames else "")


def _wan(heads: int, hidden_width: int, depth: int) -> ComfyClass:
    shallow = classes.wan(heads, hidden_width)
    return replace(shallow, arguments={**shallow.arguments, "num_layers": depth})


_SDXL = UNet(
    (Level(320, (0, 0), (0, 0, 0)), Level(640, (2, 2), (2, 2, 2)), Level(1280, (10, 10), (10, 10, 10))),
    10,
    context_width=2048,
    label_width=2816,
    linear_projections=True,
)

# Most valuable first.
FULL = {
    "flux": Case("Flux dev", "flux", Flux(19, 38), 1024, 7, weights_gb=22.2, working_gb=2.0, tokens=256),
    "sd15": Case("SD 1.5", "sd15", MODELS["sd15-full"].architecture, 512, 12, weights_gb=1.6, working_gb=0.7),
    "sdxl": Case("SDXL", "sdxl", _SDXL, 1024, 8, weights_gb=4.8, working_gb=1.5),
    "wan": Case("Wan 1.3B", "wan", _wan(12, 8960, 30), 480, 7, weights_gb=2.6, working_gb=1.2, tokens=512, frames=33),
    VAE: Case("VAE decode", "sd15", classes.SD_VAE, 1024, 7, weights_gb=0.2, working_gb=5.0),
}
# On the small Wan, so that they fit every card and the time that is left.
QUANTISED = {
    "int8": replace(FULL["wan"], title="Wan 1.3B with precision=int8", precision="int8", working_gb=2.5),
    "convrot": replace(FULL["wan"], title="Wan 1.3B from an int8 file", packing="convrot", weights_gb=1.4),
    "fp8": replace(FULL["wan"], title="Wan 1.3B from a scaled fp8 file", packing="scaledfp8", weights_gb=1.4),
    "gguf": replace(FULL["wan"], title="Wan 1.3B from Q4_K", packing="q4k", weights_gb=0.9),
}
FULL |= QUANTISED


def _tiny(name: str) -> Case:
    full = FULL[name]
    # Wan is deep enough for its blocks to repeat, and TAESD takes a single build.
    own = {"wan": _wan(2, 1024, 4), VAE: ComfyClass("comfy.taesd.taesd.TAESD", {}, takes_operations=False)}
    architecture = own.get(VAE if name == VAE else full.seeded) or MODELS[full.seeded].architecture
    frames = 5 if full.frames else None
    tiny = Case(f"Tiny {name}", full.seeded, architecture, 64, UNTIMED_STEPS + 1, 0.0, 0.0, tokens=16, frames=frames)
    return replace(tiny, packing=full.packing, precision=full.precision)


TINY = {name: _tiny(name) for name in FULL}
PRETENDED = ("wan", VAE)
"""What `--pretend` runs unless it is told otherwise: one case for each kind of workflow."""
