"""ComfyUI's own blocks, small, as functions of their inputs and weights."""

import torch

from comfyui_kiln.backends.ops.attention import attention
from support.blocks import with_weights_as_inputs
from support.comfy import import_comfyui

import_comfyui()

from comfy.ldm.flux import layers as flux  # noqa: E402
from comfy.ldm.modules import attention as unet_attention  # noqa: E402
from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock  # noqa: E402
from comfy.ops import disable_weight_init as operations  # noqa: E402


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def as_module(block):
    function, weight_shapes = with_weights_as_inputs(block)
    return Function(function), weight_shapes


def masked_attention(q, k, mask):
    return (attention(q, k, k * 2, mask, None, True),)


# Each block with its inputs' shapes for a batch of b, and two sizes n and m.
BLOCKS = {
    "ResBlock": (
        *as_module(ResBlock(32, 16, 0, out_channels=64, operations=operations)),
        lambda b, n, m: [(b, 32, n, m), (b, 16)],
    ),
    "BasicTransformerBlock": (
        *as_module(unet_attention.BasicTransformerBlock(32, 2, 16, context_dim=24, operations=operations)),
        lambda b, n, m: [(b, n, 32), (b, m, 24)],
    ),
    "SpatialTransformer": (
        *as_module(
            unet_attention.SpatialTransformer(64, 2, 32, context_dim=24, use_checkpoint=False, operations=operations)
        ),
        lambda b, n, m: [(b, 64, n, m), (b, 5, 24)],
    ),
    "DoubleStreamBlock": (
        *as_module(flux.DoubleStreamBlock(32, 2, 2.0, qkv_bias=True, operations=operations)),
        lambda b, n, m: [(b, n, 32), (b, m, 32), (b, 32), (b, 1, n + m, 8, 2, 2)],
    ),
    "masked attention": (Function(masked_attention), [], lambda b, n, m: [(b, 2, n, 8), (b, 2, m, 8), (b, 1, m)]),
}
