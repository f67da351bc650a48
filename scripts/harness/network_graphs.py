"""Builds workflows around the seeded networks of `node_pack/networks.py`, each with the core node that runs it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .graphs import MAIN, PLAIN, Graph, Link, ModelNode, add_kiln, add_node

_TEXT_ENCODERS = ("clip", "t5", "t5-large", "trained-t5", "qwen")
_VIDEO_VAES = {"wan22-vae": (48, 16), "ltx-vae": (128, 32), "minimax-vae": (24, 16), "seedvr2-vae": (16, 8)}
"""The latent's channels, and how many pixels lie along one side of one of its cells."""


def network_workflow(
    name: str,
    *,
    size: int | tuple[int, int] = 32,
    frames: int = 1,
    text: str = "a clay vase in a brick kiln",
    tiles: Mapping[str, int] | None = None,
    kiln: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    after: Sequence[ModelNode] = (),
    plain_branch: bool = False,
    report: bool = False,
) -> Graph:
    """The arguments are as for `workflow`. For a VAE, `frames` are the latent's, and `tiles` VAEDecodeTiled's."""
    width, height = (size, size) if isinstance(size, int) else size
    graph: Graph = {}
    loaded = add_node(graph, "loader", "HarnessNetwork", name=name)
    branches = {MAIN: loaded if kiln is None else add_kiln(graph, "KilnCompile", kiln, options, model=loaded)}
    if plain_branch:
        branches[PLAIN] = loaded
    for branch, link in branches.items():
        for index, (class_type, inputs) in enumerate(after):
            wire = "clip" if class_type == "HarnessEncoderLora" else "model"
            link = add_node(graph, f"{branch}_after_{index}", class_type, **{wire: link}, **inputs)
        fresh = add_node(graph, f"{branch}_fresh", "HarnessFresh", value=link)
        if name in _TEXT_ENCODERS:
            class_type, inputs = "CLIPTextEncode", {"clip": fresh, "text": text}
        else:
            class_type, inputs = _use(graph, name, fresh, (frames, height, width), tiles)
        result = add_node(graph, f"{branch}_use", class_type, **inputs)
        latent = add_node(graph, f"{branch}_latent", "HarnessAsLatent", value=result)
        add_node(graph, branch, "SaveLatent", samples=latent, filename_prefix=branch)
    if report:
        add_node(graph, "report", "KilnReport", value=[f"{MAIN}_use", 0])
    return graph


def _use(
    graph: Graph, name: str, model: Link, sizes: tuple[int, int, int], tiles: Mapping[str, int] | None
) -> ModelNode:
    def latent(channels: int, shrink: int) -> Link:
        shape = [1, channels, sizes[0], sizes[1] // shrink, sizes[2] // shrink]
        return add_node(graph, "noise", "HarnessNoise", shape=json.dumps(shape))

    if name in _VIDEO_VAES:
        inputs = {"vae": model, "samples": latent(*_VIDEO_VAES[name]), **(tiles or {})}
        return "VAEDecodeTiled" if tiles else "VAEDecode", inputs
    if name == "ltx-upscaler":
        vae = add_node(graph, "vae", "HarnessNetwork", name="ltx-vae")
        return "LTXVLatentUpsampler", {"upscale_model": model, "samples": latent(128, 32), "vae": vae}
    if name == "hunyuan-upscaler":
        widgets = {"upscale_method": "bilinear", "width": 2 * sizes[2], "height": 2 * sizes[1], "crop": "disabled"}
        return "HunyuanVideo15LatentUpscaleWithModel", {"model": model, "samples": latent(32, 16), **widgets}
    add_node(graph, "noise", "HarnessNoise", shape=json.dumps([*sizes, 3]))
    if name.startswith("clip-vision"):
        return "CLIPVisionEncode", {"clip_vision": model, "image": ["noise", 1], "crop": "center"}
    if name in ("rife", "film"):
        return "FrameInterpolate", {"interp_model": model, "images": ["noise", 1], "multiplier": 2}
    return "ImageUpscaleWithModel", {"upscale_model": model, "image": ["noise", 1]}
