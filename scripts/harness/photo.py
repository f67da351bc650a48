"""A photograph on its way through the trained SD VAE. It is Stefan van der Walt's cat, from scikit-image, under CC0."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from .graphs import MAIN, PLAIN, Graph, add_kiln, add_node
from .results import Result
from .server import ComfyServer

PHOTO = Path(__file__).with_name("cat.jpg")


def photo_pixels() -> Any:
    with Image.open(PHOTO) as image:
        return np.asarray(image, dtype=np.float32)[None] / 255


def psnr(actual: ArrayLike, expected: ArrayLike) -> float:
    """In decibels, for values from 0 to 1."""
    return -10 * math.log10(np.square(np.subtract(actual, expected, dtype=np.float64)).mean())


def add_photo(graph: Graph, server: ComfyServer) -> list[str | int]:
    (server.folder / "input").mkdir(exist_ok=True)
    shutil.copy(PHOTO, server.folder / "input")
    return add_node(graph, "photo", "LoadImage", image=PHOTO.name)


def round_trip(server: ComfyServer, kiln: Mapping[str, Any]) -> Graph:
    """Encodes and decodes it, with Kiln in the main branch and without in the plain one."""
    graph: Graph = {}
    photo = add_node(graph, "fresh", "HarnessFresh", value=add_photo(graph, server))
    loaded = add_node(graph, "loader", "HarnessNetwork", name="trained-vae")
    compiled = add_kiln(graph, "KilnCompileVAE", kiln, {"shapes": "dynamic"}, vae=loaded)
    for branch, vae in ((MAIN, compiled), (PLAIN, loaded)):
        latent = add_node(graph, f"{branch}_encode", "VAEEncode", pixels=photo, vae=vae)
        picture = add_node(graph, f"{branch}_decode", "VAEDecode", samples=latent, vae=vae)
        pixels = add_node(graph, f"{branch}_pixels", "HarnessAsLatent", value=picture)
        add_node(graph, branch, "SaveLatent", samples=pixels, filename_prefix=branch)
    return graph


def lacks_weights(result: Result) -> bool:
    """Whether the prompt ended because a trained model could not be downloaded."""
    error = result.error or ""
    return error.startswith("HarnessNetwork: ") and any(name in error for name in ("huggingface_hub", "http"))
