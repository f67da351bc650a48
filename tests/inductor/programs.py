"""Small blocks in the form that the worker exports, and the steps from one to a running artifact."""

import json

import torch
from torch.nn import functional

from comfyui_kiln import backends
from comfyui_kiln.backends.ops.attention import as_sdpa, attention
from comfyui_kiln.backends.ops.gguf_blocks import BLOCKS
from comfyui_kiln.backends.ops.packed_linear import FP8_FORMATS

PACKINGS = (*FP8_FORMATS.values(), *BLOCKS)
CPU = torch.device("cpu")
BACKEND = backends.backend("inductor")


def weight(*size, dtype=torch.float32):
    return (torch.randn(size) / torch.Size(size[1:]).numel() ** 0.5).to(dtype)


def packed_weight(outputs, inputs, packing):
    """Its bytes and its scale. In a GGUF format every bit is random, but for the exponents of the scales."""
    if packing not in BLOCKS:
        (dtype,) = (dtype for dtype, name in FP8_FORMATS.items() if name == packing)
        return (torch.randn(outputs, inputs) * 30).to(dtype).view(torch.uint8), torch.tensor(1 / 30 / inputs**0.5)
    weights, size = BLOCKS[packing]
    blocks = torch.randint(256, (outputs * inputs // weights, size), dtype=torch.uint8)
    high_bytes = {"Q4_K": [1, 3], "Q5_K": [1, 3], "Q6_K": [209]}.get(packing, [1])
    blocks[:, high_bytes] = blocks[:, high_bytes] & 0x83 | 0x0C
    return blocks.view(outputs, -1), None


def error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def block(image, context, filters, bias, query, key_value, mix):
    """A little of a ResBlock and of a transformer block. It overwrites a copy of its input, as Flux's blocks do."""
    dtype = image.dtype
    image = image.clone()
    image += functional.conv2d(
        functional.silu(functional.group_norm(image, 4)), filters.to(dtype), bias.to(dtype), 1, 1
    )
    tokens = functional.layer_norm(image.flatten(2).transpose(1, 2), image.shape[1:2])
    projected = functional.linear(tokens, query.to(dtype)), *functional.linear(context, key_value.to(dtype)).chunk(2, 2)
    q, k, v = (tensor.unflatten(2, (2, -1)).transpose(1, 2) for tensor in projected)
    attended = (attention if torch.compiler.is_exporting() else as_sdpa)(q, k, v, None, None, False).flatten(2)
    return image, functional.linear(functional.gelu(attended, approximate="tanh"), mix.to(dtype), bias.to(dtype))


BLOCK_DYNAMIC = [(0, 2, 3), (0, 1), (), (), (), (), ()]


def block_inputs(batch=2, height=9, width=7, keys=5, dtype=torch.float32, stored=torch.float16):
    sizes = [(24, 24, 3, 3), (24,), (24, 24), (48, 10), (24, 24)]
    activations = [torch.randn(batch, 24, height, width), torch.randn(batch, keys, 10)]
    return [*(tensor.to(dtype) for tensor in activations), *(weight(*size, dtype=stored) for size in sizes)]


def export(function, inputs, dynamic=None):
    class Function(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    shapes = dynamic and (tuple(dict.fromkeys(dimensions, torch.export.Dim.AUTO) for dimensions in dynamic),)
    return torch.export.export(Function(), tuple(inputs), dynamic_shapes=shapes, strict=False)


def shape_env(program):
    return next(iter(program.graph.nodes)).meta["val"].fake_mode.shape_env


def build(program, inputs, recipe, folder, owner_flags=(), target=None):
    device = inputs[0].device
    (rung,) = (rung for rung in (*BACKEND.recipes(device), BACKEND.draft(device)) if rung and rung.name == recipe)
    job = backends.Build(program, inputs, recipe, [*rung.flags, *owner_flags], folder, lambda stage: None, target)
    return json.loads(json.dumps(backends.builder("inductor")(job)))
