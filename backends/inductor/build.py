"""The worker's half of the Inductor backend."""

import contextlib
import os
import sys

import torch
from torch._functorch import config as autograd_config
from torch._inductor import config

from ...contract.card import describe_card, typical_card
from ..interface import Build, Handle
from .draft_build import build_draft
from .flags import parse_flags
from .processor import this_processor
from .settings import inductor_settings

_MOST_VECTORS = 32


def build(job: Build) -> Handle:
    known = config.get_config_copy()
    flags = parse_flags(job.flags, {**known, "launch_plan": True})
    is_planned = flags.settings.pop("launch_plan", True)
    # An older torch lacks some settings, along with what they would turn off.
    settings = {name: value for name, value in inductor_settings(job.recipe).items() if name in known} | flags.settings
    if job.inputs[0].is_cuda and this_processor().is_x86:
        # The little host code of a GPU artifact uses no vector extension, so that its key need not name the processor.
        settings["cpp.simdlen"] = 1
    if job.inputs[0].is_cuda and sys.platform == "win32":
        _tell_triton_its_cache()
    if _gives_only_vectors(job.program):
        # A time embedding may round its frequencies on purpose, and Inductor would leave that rounding out.
        settings.setdefault("emulate_precision_casts", True)
    with _hardware(job), torch.no_grad(), config.patch(settings), autograd_config.patch(enable_autograd_cache=False):
        return {"recipe": job.recipe, **_by_recipe(job, flags.rewrites, is_planned)}


def _by_recipe(job: Build, rewrites: list[str], is_planned: bool) -> Handle:
    if job.recipe == "draft":
        return build_draft(job, rewrites)
    # Importing Inductor's compiler takes longer than several drafts.
    from .aoti_build import build_aoti
    from .wrapper_build import build_wrapper

    return build_wrapper(job, rewrites, is_planned) if job.recipe == "wrapper" else build_aoti(job)


def _tell_triton_its_cache() -> None:
    """Triton would take the variable's bytes for UTF-8, which on Windows fails for a user's name with an accent."""
    from triton import knobs

    if folder := os.environ.get("TRITON_CACHE_DIR"):
        knobs.cache.dir = folder


def _hardware(job: Build) -> contextlib.AbstractContextManager[None]:
    card = job.card or (typical_card(job.target) if job.target else None)
    device = job.inputs[0].device
    if card is None and not (device.type == "cuda" and job.recipe == "wrapper" and not torch.version.hip):
        return contextlib.nullcontext()
    from .without_card import compiling_for, sparing_tritons_driver

    if card is None:
        return sparing_tritons_driver(describe_card(device))
    if device.type != "cuda":
        raise ValueError(f"a graph for {card['name']} must be traced on fake CUDA tensors")
    return compiling_for(card, device.index)


def _gives_only_vectors(program: torch.export.ExportedProgram) -> bool:
    shapes = [result.meta["val"].shape for result in program.graph.output_node().all_input_nodes]
    return all(len(shape) == 2 and isinstance(shape[0], int) and shape[0] <= _MOST_VECTORS for shape in shapes)
