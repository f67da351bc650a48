"""How much of a model TensorRT builds for a card that is not there. No engine is run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .families import FAMILIES, FamilyMissingError, with_first_model_that_loads
from .graphs import Graph, vae_workflow, workflow
from .network_graphs import network_workflow
from .server import ComfyServer

TARGET = "sm_89"
DTYPES = ("fp16", "bf16")
_NETWORKS: dict[str, Callable[..., Graph]] = {
    "SD VAE": partial(vae_workflow, "sd15", "VAEDecode", size=(32, 48)),
    # As many frames as Wan makes, since the first five are decoded in eager.
    "Wan VAE": partial(vae_workflow, "wan", "VAEDecode", size=(16, 24), frames=81),
    "ESRGAN": partial(network_workflow, "esrgan", size=(24, 32)),
    "SwinIR": partial(network_workflow, "swinir", size=(24, 32)),
}
ROWS = (*FAMILIES, *_NETWORKS)
HEAVY_IN_LONE_LAYERS = ("SD3",)
"""In their small models over a tenth of the work is in lone layers, which a card runs uncompiled."""


@dataclass(frozen=True)
class Built:
    flop_share: float
    failures: list[str]
    """Of any recipe, so without one the first has built everything."""
    report: str


def building_server(folder: Path, dtype: str) -> ComfyServer:
    """As `kiln build` starts it. Its models, VAEs and upscalers compute in `dtype`."""
    flags = ["--cpu", f"--{dtype}-unet", f"--{dtype}-vae", "--use-pytorch-cross-attention"]
    return ComfyServer(folder, flags=flags, env={"KILN_TARGET": TARGET})


def build_row(server: ComfyServer, row: str, dtype: str) -> Built:
    settings: dict[str, Any] = {"kiln": {"backend": "tensorrt"}, "options": {"shapes": "dynamic"}, "report": True}
    if row in _NETWORKS:
        # ComfyUI runs upscalers in fp32, so only `precision` narrows them.
        settings["options"]["precision"] = "model" if row.endswith("VAE") else dtype
        return _build(server, _NETWORKS[row](**settings))
    # Without this node a CPU would compute in fp32 whatever the weights' type.
    settings |= {"size": (160, 192), "steps": 1, "before": [("ModelComputeDtype", {"dtype": dtype})]}
    return with_first_model_that_loads(row, lambda model: _build(server, workflow(model, **settings)))


def _build(server: ComfyServer, graph: Graph) -> Built:
    earlier = {job["id"] for job in server.status()["jobs"]}
    server.post("/harness/take_built_flops")
    result = server.render(graph)
    if result.error and result.error.startswith("UNETLoader"):
        raise FamilyMissingError(result.error)
    report = result.checked().history["outputs"]["report"]["text"][0]
    flops = server.post("/harness/take_built_flops")
    failed = [job for job in server.status()["jobs"] if job["failure"] and job["id"] not in earlier]
    failures = [f"{job['region']}: {job['failure']['cause']}" for job in failed]
    return Built(flops["built"] / flops["total"], failures, report)
