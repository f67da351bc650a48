"""The worker's half of the Inductor backend."""

import torch
from torch._functorch import config as autograd_config
from torch._inductor import config

from ..interface import Build, Handle
from .aoti_build import build_aoti
from .settings import inductor_settings
from .wrapper_build import build_wrapper

_BUILDERS = {"wrapper": build_wrapper, "aoti": build_aoti}


def build(job: Build) -> Handle:
    graph = job.program.graph_module
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    with torch.no_grad(), config.patch(inductor_settings()), autograd_config.patch(enable_autograd_cache=False):
        return {"recipe": job.recipe, **_BUILDERS[job.recipe](graph, inputs, job.folder, job.on_stage)}
