"""Measures one model family under Kiln: how close it is to eager, and how much of its work runs compiled."""

from dataclasses import dataclass

from .graphs import MAIN, PLAIN, sampler_id, workflow
from .results import relative_error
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
}
LARGEST_ERROR = 2e-3
LEAST_FLOP_SHARE = 0.9


class FamilyMissingError(RuntimeError):
    """ComfyUI's own loader refuses every seeded model of the family."""


@dataclass(frozen=True)
class Support:
    model: str
    error: float
    flop_share: float
    report: str

    @property
    def holds(self) -> bool:
        return self.error <= LARGEST_ERROR and self.flop_share >= LEAST_FLOP_SHARE


def measure_family(server: ComfyServer, family: str, backend: str) -> Support:
    for model in FAMILIES[family]:
        counted = [("HarnessCountFlops", dict[str, object]())]
        prompt = server.queue(workflow(model, kiln={"backend": backend}, after=counted, plain_branch=True, report=True))
        result = server.wait(prompt)
        if (result.error or "").startswith("UNETLoader"):
            continue
        error = relative_error(result.checked().latent, result.latents[PLAIN])
        # The last step, because the first also runs eager to verify each artifact.
        flops = server.get(f"/harness/flops/{prompt}")
        uncompiled, total = (flops[sampler_id(branch)][-1] for branch in (MAIN, PLAIN))
        return Support(model, error, 1 - uncompiled / total, result.history["outputs"]["report"]["text"][0])
    raise FamilyMissingError(f"This ComfyUI does not load {family}: {str(result.error).splitlines()[0]}")
