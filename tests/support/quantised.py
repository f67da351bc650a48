"""Seeded checkpoints in ComfyUI's quantised formats. Each function gives a loader's class and its inputs."""

import json

import torch
from safetensors.torch import load_file, save_file

from harness import add_node, model_file, workflow

FP8 = torch.float8_e4m3fn


def quantised_file(server, name, dtype, scale_key, *, extra_tensors=None, layer_format=None):
    """sd15 with every linear weight in `dtype`, and its scale under `scale_key`."""
    tensors = load_file(model_file("sd15").ensure())
    layers = [key.removesuffix(".weight") for key, tensor in tensors.items() if tensor.ndim == 2]
    for layer in layers:
        weight = tensors[f"{layer}.weight"].float()
        scale = weight.abs().max() / 127
        tensors[f"{layer}.weight"] = (weight / scale if dtype is FP8 else (weight / scale).round()).to(dtype)
        tensors[f"{layer}.{scale_key}"] = scale
        if layer_format == "float8_e4m3fn":
            tensors[f"{layer}.input_scale"] = torch.tensor(0.1)
    formats = {"layers": {layer: {"format": layer_format} for layer in layers}}
    path = server.folder / "models" / "diffusion_models" / f"{name}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    # ComfyUI may still have an earlier copy mapped.
    if not path.exists():
        metadata = {"_quantization_metadata": json.dumps(formats)} if layer_format else None
        save_file(tensors | (extra_tensors or {}), path, metadata)
    return {"unet_name": path.name, "weight_dtype": "default"}


def plain_fp8(server):
    return "UNETLoader", {"unet_name": model_file("sd15").name, "weight_dtype": "fp8_e4m3fn"}


def fast_fp8(server):
    return "UNETLoader", {"unet_name": model_file("sd15").name, "weight_dtype": "fp8_e4m3fn_fast"}


def scaled_fp8(server):
    marker = {"scaled_fp8": torch.zeros(0, dtype=FP8)}
    return "UNETLoader", quantised_file(server, "scaled", FP8, "scale_weight", extra_tensors=marker)


def fp8_tensors(server):
    return "UNETLoader", quantised_file(server, "fp8_tensors", FP8, "weight_scale", layer_format="float8_e4m3fn")


def int8_tensors(server):
    return "UNETLoader", quantised_file(server, "int8", torch.int8, "weight_scale", layer_format="int8_tensorwise")


def gguf_style(server):
    return "PackedLoader", {"unet_name": model_file("sd15").name}


def loaded_by(loader, backend, model="sd15", **arguments):
    graph = workflow(model, **{"kiln": {"backend": backend}, "plain_branch": True, "report": True, **arguments})
    add_node(graph, "loader", loader[0], **loader[1])
    return graph
