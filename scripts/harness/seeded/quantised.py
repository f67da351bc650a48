"""Writes a seeded model with its blocks' linear weights quantised. The values are those of its bf16 file."""

import json
import uuid
from collections.abc import Callable, Mapping
from functools import partial, reduce
from pathlib import Path

import torch
from safetensors.torch import save_file

from .layers import Layout
from .writer import draw

Tensors = dict[str, torch.Tensor]
"""By their names within a layer."""

_GROUP = 256


def _notes(**fields: object) -> Tensors:
    return {"comfy_quant": torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)}


def _fp8(weight: torch.Tensor) -> Tensors:
    scale = weight.abs().max() / 448
    return {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale": scale, **_notes(format="float8_e4m3fn")}


def _int8(weight: torch.Tensor, *, rotates: bool) -> Tensors:
    if rotates:
        hadamard = reduce(torch.kron, [0.5 - torch.eye(4).flip(0)] * 4)
        weight = (weight.view(-1, _GROUP) @ hadamard).view(weight.shape)
    scale = (weight.abs().amax(1, keepdim=True) if rotates else weight.abs().max()) / 127
    notes = _notes(format="int8_tensorwise", convrot=rotates, convrot_groupsize=_GROUP)
    return {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale, **notes}


def _q4_k(weight: torch.Tensor) -> Tensors:
    """Each run of 32 is spread over its own range. GGUF's own tools search for better scales."""
    runs = weight.view(-1, 8, 32)
    offsets = (-runs.amin(2)).clamp_min(0)
    scales = (runs.amax(2) + offsets) / 15
    units = [(each.amax(1, keepdim=True) / 63).half().clamp_min(1e-7) for each in (scales, offsets)]
    scales, offsets = ((each / unit).round().clamp(1, 63) for each, unit in zip((scales, offsets), units, strict=True))
    steps = (runs + (offsets * units[1])[..., None]) / (scales * units[0])[..., None]
    numbers, scales, offsets = (each.to(torch.uint8) for each in (steps.round().clamp(0, 15), scales, offsets))
    parts = [
        *(unit.view(torch.uint8) for unit in units),
        *(each[:, :4] | (each[:, 4:] >> 4 << 6) for each in (scales, offsets)),
        (scales[:, 4:] & 15) | (offsets[:, 4:] << 4),
        (numbers[:, ::2] | (numbers[:, 1::2] << 4)).flatten(1),
    ]
    return {"weight": torch.cat(parts, 1).view(len(weight), -1)}


_PACKERS: dict[str, Callable[[torch.Tensor], Tensors]] = {
    "scaledfp8": _fp8,
    "int8": partial(_int8, rotates=False),
    "convrot": partial(_int8, rotates=True),
    "q4k": _q4_k,
}


def write_quantised(
    path: Path, layout: Layout, seed: str, packing: str, metadata: Mapping[str, str] | None = None
) -> list[str]:
    """Returns the names of the file's tensors."""
    tensors: Tensors = {}
    for name, random in layout.items():
        bits = torch.from_numpy(draw(random, f"{seed}/{name}")).view(torch.int32).bitwise_and_(-1 << 16)
        values = bits.view(torch.float32).view(random.shape)
        if "blocks." in name and name.endswith(".weight") and values.ndim == 2 and values.shape[1] % _GROUP == 0:
            tensors |= {name.removesuffix("weight") + part: each for part, each in _PACKERS[packing](values).items()}
        else:
            tensors[name] = values.bfloat16()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_file = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        save_file(tensors, partial_file, dict(metadata) if metadata else None)
        partial_file.replace(path)
    finally:
        partial_file.unlink(missing_ok=True)
    return list(tensors)
