"""Measures one model family under Kiln: how close it is to eager, how much runs compiled, and whether builds end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from .graphs import MAIN, PLAIN, sampler_id, workflow
from .results import relative_error
from .seeded import MODELS, ClassMissingError
from .server import ComfyServer

# Each family's seeded models, smallest first. Which ones load depends on ComfyUI's version.
FAMILIES = {
    "SD 1.5": ("sd15",),
    "SD 2.1": ("sd21",),
    "SDXL": ("sdxl",),
    "SD3": ("sd3",),
    "Flux": ("flux",),
    "Flux 2": ("flux2", "flux2-slice"),
    "Wan": ("wan",),
    "Qwen-Image": ("qwen-image",),
    "Z-Image": ("z-image",),
    "LTX-Video": ("ltx-video",),
    "Wan i2v": ("wan-i2v",),
    "Wan 2.2 5B": ("wan-5b",),
    "Wan VACE": ("wan-vace",),
    "Wan camera": ("wan-camera",),
    "Wan S2V": ("wan-s2v",),
    "Wan HuMo": ("wan-humo",),
    "Wan SCAIL": ("wan-scail",),
    "Wan Animate 2": ("wan-animate2",),
    "Qwen-Image Edit": ("qwen-image-edit",),
    "LTX-2": ("ltx2",),
    "LTX-2.3": ("ltx2-3",),
    "MiniMax H3": ("minimax-h3",),
    "MiniMax H3 keyframe": ("minimax-h3-keyframe",),
    "HiDream": ("hidream",),
    "HiDream-O1": ("hidream-o1",),
    "Anima": ("anima",),
    "Lotus": ("lotus",),
    "HunyuanVideo": ("hunyuan-video",),
    "HunyuanVideo 1.5": ("hunyuan-video-1-5",),
    "CogVideoX": ("cogvideox",),
    "Kandinsky 5": ("kandinsky5",),
    "SeedVR2": ("seedvr2",),
    "Mage-Flow": ("mage-flow",),
    "LongCat-Image": ("longcat",),
    "Ovis": ("ovis",),
    "Chroma": ("chroma",),
    "Chroma Radiance": ("chroma-radiance",),
    "Lumina 2": ("lumina2",),
    "OmniGen 2": ("omnigen2",),
    "Boogu": ("boogu",),
    "Krea 2": ("krea2",),
    "ERNIE-Image": ("ernie",),
    "Ideogram 4": ("ideogram4",),
    "Lens": ("lens",),
    "JoyImage": ("joyimage",),
    "PixelDiT": ("pixeldit",),
    "ACE-Step": ("ace-step",),
    "ACE-Step 1.5": ("ace-step-1-5",),
    "Stable Audio": ("stable-audio",),
    "Stable Audio 3": ("stable-audio3",),
    "Hunyuan3D 2": ("hunyuan3d",),
    "Hunyuan3D 2.1": ("hunyuan3d-2-1",),
}
# Those that are right, but miss one of the limits below.
KNOWN_MISSES = {
    "Wan Animate 2": "its self-attention loops over the frames and is not compiled",
    "PixelDiT": "its pixel blocks loop over the size, and are built for each",
}
_MISSES_WITH_IREE = {
    "Wan HuMo": "IREE cannot compile its audio attention for varying sizes",
    "Mage-Flow": "its time embedding fails the trial at each size",
    "Chroma Radiance": "its pixel blocks have the patches as their batch, and are built for each size",
}
LARGEST_ERROR = 2e-3
LEAST_FLOP_SHARE = 0.9
# Each side differs between any two, so that the second render shows Kiln every size that can vary.
SIZES = ((128, 128), (160, 192), (224, 160))

_Result = TypeVar("_Result")


class FamilyMissingError(RuntimeError):
    """This ComfyUI cannot load the seeded model, or any of the family's."""


@dataclass(frozen=True)
class Render:
    error: float
    flop_share: float
    builds: int
    report: str


@dataclass(frozen=True)
class Support:
    """A family's renders, one for each of SIZES, with ever longer prompts and videos."""

    model: str
    renders: tuple[Render, ...]

    @property
    def error(self) -> float:
        # Unlike Python's, NumPy's maximum does not pass over a NaN.
        return float(np.max([render.error for render in self.renders]))

    @property
    def flop_share(self) -> float:
        return min(render.flop_share for render in self.renders)

    @property
    def late_builds(self) -> int:
        """Builds at the last size, by when Kiln should have artifacts for any size."""
        return self.renders[-1].builds

    @property
    def is_right(self) -> bool:
        return self.error <= LARGEST_ERROR and self.flop_share > 0

    @property
    def holds(self) -> bool:
        return self.is_right and self.flop_share >= LEAST_FLOP_SHARE and not self.late_builds

    @property
    def report(self) -> str:
        """Each render's figures, and Kiln's report after the last."""
        lines = [
            f"{width}x{height}: {render.flop_share:.1%} compiled, error {render.error:.0e}, {render.builds} builds"
            for (width, height), render in zip(SIZES, self.renders, strict=True)
        ]
        return "\n".join([*lines, self.renders[-1].report])


def is_known_miss(family: str, backend: str) -> bool:
    return family in KNOWN_MISSES or (backend == "iree" and family in _MISSES_WITH_IREE)


def measure_family(server: ComfyServer, family: str, backend: str) -> Support:
    def measure(model: str) -> Support:
        return Support(model, tuple(_render(server, model, backend, index) for index in range(len(SIZES))))

    return with_first_model_that_loads(family, measure)


def with_first_model_that_loads(family: str, measure: Callable[[str], _Result]) -> _Result:
    for model in FAMILIES[family]:
        try:
            return measure(model)
        except (ClassMissingError, FamilyMissingError) as error:
            reason = str(error).splitlines()[0]
    raise FamilyMissingError(f"This ComfyUI does not load {family}: {reason}")


def _render(server: ComfyServer, model: str, backend: str, index: int) -> Render:
    entry, scale = MODELS[model], index + 1
    graph = workflow(
        model,
        size=SIZES[index],
        tokens=entry.tokens * scale,
        frames=entry.frames and 1 + (entry.frames - 1) * scale,
        kiln={"backend": backend},
        after=[("HarnessCountFlops", {})],
        plain_branch=True,
        report=True,
    )
    earlier_jobs = {job["id"] for job in server.status()["jobs"]}
    prompt = server.queue(graph)
    result = server.wait(prompt)
    if result.error and result.error.startswith("UNETLoader"):
        raise FamilyMissingError(result.error)
    error = relative_error(result.checked().latent, result.latents[PLAIN])
    flops = server.get(f"/harness/flops/{prompt}")
    uncompiled, total = (sum(flops[sampler_id(branch)]) for branch in (MAIN, PLAIN))
    # Jobs and not artifacts, because a build that fails costs its time too.
    builds = sum(job["id"] not in earlier_jobs for job in server.status()["jobs"])
    return Render(error, 1 - uncompiled / total, builds, result.history["outputs"]["report"]["text"][0])
