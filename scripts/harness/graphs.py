"""Builds workflows in the format that ComfyUI's API takes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .seeded import MODELS, SeededFile, Sizes, model_file

Graph = dict[str, dict[str, Any]]
Link = list[str | int]
# A node that takes a MODEL as `model` and returns one: its class and its other inputs.
ModelNode = tuple[str, Mapping[str, Any]]

# The branches, which are also the ids of their SaveLatent nodes.
MAIN = "main"
PLAIN = "plain"

KILN_WIDGETS = {"backend": "inductor", "mode": "wait", "on_failure": "fallback"}
OPTIONS_WIDGETS = {"timeout_s": 600, "memory_gb": 0.0, "precision": "model", "shapes": "auto"}


def sampler_id(branch: str) -> str:
    return f"{branch}_sampler"


def add_node(graph: Graph, node_id: str, class_type: str, /, **inputs: Any) -> Link:
    """Add a node, or replace the one with this id. Returns a link to its first output."""
    graph[node_id] = {"class_type": class_type, "inputs": inputs}
    return [node_id, 0]


def lora(model: str, strength: float = 1.0, seed: int = 0) -> ModelNode:
    """A seeded LoRA, for `before` or `after`."""
    return "LoraLoaderModelOnly", {"lora_name": SeededFile("lora", model, seed).name, "strength_model": strength}


def workflow(
    model: str,
    *,
    size: int | tuple[int, int] = 128,
    steps: int = 2,
    cfg: float | None = None,
    seed: int = 0,
    tokens: int | None = None,
    batch: int = 1,
    frames: int | None = None,
    checkpoint_seed: int = 0,
    checkpoint_dtype: str | None = None,
    kiln: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    before: Sequence[ModelNode] = (),
    after: Sequence[ModelNode] = (),
    controlnet: float | None = None,
    plain_branch: bool = False,
    report: bool = False,
) -> Graph:
    """Sample a seeded model: loader, `before`, Kiln, `after`, KSampler, SaveLatent.

    `size` is in pixels, one number or (width, height), and `frames` is a video model's length. `kiln` and `options`
    override KILN_WIDGETS and OPTIONS_WIDGETS; with `kiln=None` there is no Kiln node. `controlnet` is the strength of
    a seeded ControlNet. `plain_branch` samples a second time without the Kiln node, after the main branch. `report`
    puts KilnReport after the main sampler.
    """
    if options is not None and kiln is None:
        raise ValueError("`options` needs a Kiln node: pass `kiln={}` too.")
    width, height = (size, size) if isinstance(size, int) else size
    entry = MODELS[model]
    if frames is not None and entry.frames is None:
        raise ValueError(f"`frames` needs a video model, and {model} is not one.")
    sizes = Sizes(width, height, frames or entry.frames or 1, tokens or entry.tokens)
    graph: Graph = {}
    name = model_file(model, checkpoint_seed, checkpoint_dtype).name
    loader = "HarnessGgufLoader" if checkpoint_dtype == "q4k" else "UNETLoader"
    loaded = add_node(graph, "loader", loader, unet_name=name, weight_dtype="default")
    shared = _add_chain(graph, "before", loaded, before)

    sampling = {
        **_add_conditioning(graph, model, sizes),
        "seed": seed,
        "steps": steps,
        "cfg": entry.cfg if cfg is None else cfg,
    }
    if controlnet is not None:
        hint = add_node(graph, "hint", "HarnessImage", seed=0, width=width, height=height)
        sampling["positive"] = _add_controlnet(graph, model, sampling["positive"], hint, controlnet)
    empty = _add_empty_latent(graph, model, sizes, batch)

    main = shared if kiln is None else add_kiln(graph, "KilnCompileModel", kiln, options, model=shared)
    sampled = _add_branch(graph, MAIN, main, after, sampling, latent=empty)
    if report:
        add_node(graph, "report", "KilnReport", value=sampled)
    if plain_branch:
        _add_branch(graph, PLAIN, shared, after, sampling, latent=empty, after=sampled)
    if entry.streams and len(entry.streams(sizes)) > 1:
        for branch in (MAIN, PLAIN) if plain_branch else (MAIN,):
            flat = add_node(graph, f"{branch}_flat", "HarnessFlatLatent", latent=[sampler_id(branch), 0])
            graph[branch]["inputs"]["samples"] = flat
    return graph


def vae_workflow(
    vae: str,
    node: str,
    *,
    size: int | tuple[int, int] = 64,
    frames: int = 1,
    kiln: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    plain_branch: bool = False,
    report: bool = False,
    **widgets: int,
) -> Graph:
    """Put noise through a seeded VAE with VAEDecode, VAEEncode or a tiled `node`, which takes `widgets`.

    The other arguments are as for `workflow`. Pictures are saved as latents too, since a PNG would round them.
    """
    width, height = (size, size) if isinstance(size, int) else size
    graph: Graph = {}
    loaded = add_node(graph, "loader", "VAELoader", vae_name=SeededFile("vae", vae).name)
    branches = {MAIN: loaded if kiln is None else add_kiln(graph, "KilnCompileVAE", kiln, options, vae=loaded)}
    if plain_branch:
        branches[PLAIN] = loaded
    noise = add_node(graph, "noise", "HarnessVAENoise", vae=loaded, width=width, height=height, frames=frames)
    for branch, link in branches.items():
        if "Decode" in node:
            pictures = add_node(graph, f"{branch}_vae", node, vae=link, samples=noise, **widgets)
            result = add_node(graph, f"{branch}_pixels", "HarnessAsLatent", value=pictures)
        else:
            result = add_node(graph, f"{branch}_vae", node, vae=link, pixels=["noise", 1], **widgets)
        add_node(graph, branch, "SaveLatent", samples=result, filename_prefix=branch)
    if report:
        add_node(graph, "report", "KilnReport", value=[f"{MAIN}_vae", 0])
    return graph


def checkpoint_workflow(
    checkpoint: str, prompt: str, *, size: int, steps: int, cfg: float, kiln: Mapping[str, Any] | None = None
) -> Graph:
    """Text to image with a trained checkpoint that holds its text encoder and VAE. The picture's node is "picture"."""
    graph: Graph = {}
    model = add_node(graph, "loader", "CheckpointLoaderSimple", ckpt_name=checkpoint)
    if kiln is not None:
        model = add_kiln(graph, "KilnCompileModel", kiln, None, model=model)
    sampling = {
        "positive": add_node(graph, "positive", "CLIPTextEncode", clip=["loader", 1], text=prompt),
        "negative": add_node(graph, "negative", "CLIPTextEncode", clip=["loader", 1], text=""),
        "seed": 0,
        "steps": steps,
        "cfg": cfg,
    }
    empty = add_node(graph, "empty", "EmptyLatentImage", width=size, height=size, batch_size=1)
    sampled = _add_branch(graph, MAIN, model, (), sampling, latent=empty)
    decoded = add_node(graph, "decode", "VAEDecode", samples=sampled, vae=["loader", 2])
    add_node(graph, "picture", "SaveImage", images=decoded, filename_prefix="picture")
    return graph


def _add_chain(graph: Graph, prefix: str, model: Link, nodes: Sequence[ModelNode]) -> Link:
    for index, (class_type, inputs) in enumerate(nodes):
        model = add_node(graph, f"{prefix}_{index}", class_type, model=model, **inputs)
    return model


def add_kiln(
    graph: Graph, node: str, widgets: Mapping[str, Any], options: Mapping[str, Any] | None, **source: Link
) -> Link:
    inputs = {**KILN_WIDGETS, **widgets}
    if options is not None:
        inputs["options"] = add_node(graph, "options", "KilnOptions", **{**OPTIONS_WIDGETS, **options})
    return add_node(graph, "kiln", node, **source, **inputs)


def _add_conditioning(graph: Graph, model: str, sizes: Sizes) -> dict[str, Any]:
    entry = MODELS[model]
    inputs: dict[str, Any] = {
        "tokens": sizes.tokens,
        "width": entry.architecture.context_width,
        "pooled": entry.pooled_width,
    }
    if entry.masks_text:
        inputs["masked"] = True
    if entry.extras:
        inputs["more"] = json.dumps(entry.extras(sizes))
    return {
        "positive": add_node(graph, "positive", "HarnessConditioning", seed=1001, **inputs),
        "negative": add_node(graph, "negative", "HarnessConditioning", seed=1002, **inputs),
    }


def _add_empty_latent(graph: Graph, model: str, sizes: Sizes, batch: int) -> Link:
    entry = MODELS[model]
    if entry.streams:
        shapes = json.dumps([[batch, *shape[1:]] for shape in entry.streams(sizes)])
        return add_node(graph, "empty", "HarnessLatentStreams", shapes=shapes, first_frame=entry.first_frame)
    length = {} if entry.frames is None else {"length": sizes.frames}
    # The sampler gives an empty latent as many channels as the model needs.
    return add_node(
        graph, "empty", entry.latent_node, width=sizes.width, height=sizes.height, batch_size=batch, **length
    )


def _add_controlnet(graph: Graph, model: str, conditioning: Link, hint: Link, strength: float) -> Link:
    loaded = add_node(graph, "controlnet", "ControlNetLoader", control_net_name=SeededFile("controlnet", model).name)
    inputs = {"conditioning": conditioning, "control_net": loaded, "image": hint, "strength": strength}
    return add_node(graph, "controlled", "ControlNetApply", **inputs)


def _add_branch(
    graph: Graph, branch: str, model: Link, nodes: Sequence[ModelNode], sampling: Mapping[str, Any], **start: Link
) -> Link:
    sampled = add_node(
        graph,
        sampler_id(branch),
        "KSampler",
        model=_add_chain(graph, f"{branch}_after", model, nodes),
        latent_image=add_node(graph, f"{branch}_latent", "HarnessFreshLatent", **start),
        sampler_name="euler",
        scheduler="simple",
        denoise=1.0,
        **sampling,
    )
    add_node(graph, branch, "SaveLatent", samples=sampled, filename_prefix=branch)
    return sampled
