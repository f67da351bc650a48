"""The worker's half of the Inductor backend."""

import torch
from torch._functorch import config as autograd_config
from torch._inductor import config

from ..interface import Build, Handle
from .aoti_build import build_aoti
from .flags import parse_flags
from .settings import inductor_settings
from .wrapper_build import build_wrapper

_MOST_VECTORS = 32


def build(job: Build) -> Handle:
    known = config.get_config_copy()
    flags = parse_flags(job.flags, known)
    # An older torch lacks some settings, along with what they would turn off.
    settings = {name: value for name, value in inductor_settings(job.recipe).items() if name in known} | flags.settings
    if _gives_only_vectors(job.program):
        # A time embedding may round its frequencies on purpose, and Inductor would leave that rounding out.
        settings.setdefault("emulate_precision_casts", True)
    with torch.no_grad(), config.patch(settings), autograd_config.patch(enable_autograd_cache=False):
        handle = build_wrapper(job, flags.rewrites) if job.recipe == "wrapper" else build_aoti(job)
    return {"recipe": job.recipe, **handle}


def _gives_only_vectors(program: torch.export.ExportedProgram) -> bool:
    shapes = [result.meta["val"].shape for result in program.graph.output_node().all_input_nodes]
    return all(len(shape) == 2 and isinstance(shape[0], int) and shape[0] <= _MOST_VECTORS for shape in shapes)
