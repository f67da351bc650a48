"""ComfyUI's own blocks, small, as functions of their inputs and weights."""

import torch

from comfyui_kiln.backends.attention import attention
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


def with_weights_as_inputs(block):
    """The function, and the shapes of the weights that follow the block's inputs."""
    weights = dict(block.named_parameters())

    def call(*tensors):
        inputs = tuple(tensor.clone() for tensor in tensors[: -len(weights)])
        result = torch.func.functional_call(block, dict(zip(weights, tensors[len(inputs) :], strict=True)), inputs)
        return tuple(tensor.contiguous() for tensor in (result if isinstance(result, tuple) else (result,)))

    return Function(call), [weight.shape for weight in weights.values()]


def masked_attention(q, k, mask):
    return (attention(q, k, k * 2, mask, None, True),)


# Each block with its inputs' shapes for a batch of b, and two sizes n and m.
BLOCKS = {
    "ResBlock": (
        *with_weights_as_inputs(ResBlock(32, 16, 0, out_channels=64, operations=operations)),
        lambda b, n, m: [(b, 32, n, m), (b, 16)],
    ),
    "BasicTransformerBlock": (
        *with_weights_as_inputs(unet_attention.BasicTransformerBlock(32, 2, 16, context_dim=24, operations=operations)),
        lambda b, n, m: [(b, n, 32), (b, m, 24)],
    ),
    "SpatialTransformer": (
        *with_weights_as_inputs(
            unet_attention.SpatialTransformer(64, 2, 32, context_dim=24, use_checkpoint=False, operations=operations)
        ),
        lambda b, n, m: [(b, 64, n, m), (b, 5, 24)],
    ),
    "DoubleStreamBlock": (
        *with_weights_as_inputs(flux.DoubleStreamBlock(32, 2, 2.0, qkv_bias=True, operations=operations)),
        lambda b, n, m: [(b, n, 32), (b, m, 32), (b, 32), (b, 1, n + m, 8, 2, 2)],
    ),
    "masked attention": (Function(masked_attention), [], lambda b, n, m: [(b, 2, n, 8), (b, 2, m, 8), (b, 1, m)]),
}
