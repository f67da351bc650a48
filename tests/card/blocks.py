"""ComfyUI's own blocks, with random weights. The default sizes are tiny, and uneven so that masks matter."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch

from support.comfy import import_comfyui


@dataclass(frozen=True, eq=False)
class Block:
    function: Callable
    """From the tensors to the results. It writes to none of them."""
    tensors: list[torch.Tensor]
    """The inputs, and then the weights."""
    dynamic: list[tuple[int, ...]] | None = None
    """The dimensions that vary, for each tensor."""
    name: str | None = None
    in_place: Callable | None = None
    """The same as ComfyUI runs it, where it may write to its inputs."""
    precision: str = "model"

    def eager(self, tensors):
        return (self.in_place or self.function)(*tensors)


def _block(make):
    """`make` gives a module, and its arguments by name, with the shape in place of each input tensor."""

    @functools.wraps(make)
    def made(*, dtype=torch.float32, varying=(), **sizes):
        """`varying` has the dimensions that vary, for each of the first inputs."""
        import_comfyui()
        from comfy.ops import disable_weight_init

        module, arguments = make(disable_weight_init, **sizes)
        shapes = {name: shape for name, shape in arguments.items() if isinstance(shape, tuple)}
        weights = dict(module.eval().named_parameters())
        random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        tensors = [
            random(shape).to(torch.float32 if name in ("pe", "freqs") else dtype) for name, shape in shapes.items()
        ]
        tensors += [(random(weight.shape) / weight[0].numel() ** 0.5).to(dtype) for weight in weights.values()]

        def in_place(*given):
            inputs = dict(zip(shapes, given, strict=False))
            named = dict(zip(weights, given[len(shapes) :], strict=True))
            result = torch.func.functional_call(module, named, (), arguments | inputs)
            return result if isinstance(result, tuple) else (result,)

        def function(*given):
            copies = (tensor.clone() for tensor in given[: len(shapes)])
            return tuple(result.contiguous() for result in in_place(*copies, *given[len(shapes) :]))

        bound = inspect.signature(make).bind(None, **sizes)
        bound.apply_defaults()
        dynamic = [*varying, *[()] * (len(tensors) - len(varying))] if varying else None
        return Block(function, tensors, dynamic, f"{make.__name__} {bound.args[1:]} {dtype} {varying}", in_place)

    return made


@_block
def unet_res(operations, batch=2, channels=64, out_channels=64, height=12, width=10):
    from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock

    module = ResBlock(channels, 4 * out_channels, 0.0, out_channels, operations=operations)
    return module, {"x": (batch, channels, height, width), "emb": (batch, 4 * out_channels)}


@_block
def unet_transformer(operations, batch=2, channels=64, heads=2, height=6, width=5, context=48, use_linear=False):
    from comfy.ldm.modules.attention import SpatialTransformer

    module = SpatialTransformer(
        channels, heads, channels // heads, context_dim=context, use_linear=use_linear, operations=operations
    )
    return module, {"x": (batch, channels, height, width), "context": (batch, 77, context), "transformer_options": {}}


@_block
def flux(operations, channels=64, heads=2, tokens=24, words=7):
    from comfy.ldm.flux.layers import DoubleStreamBlock

    module = DoubleStreamBlock(channels, heads, 4.0, qkv_bias=True, operations=operations)
    rotations = (1, 1, words + tokens, channels // heads // 2, 2, 2)
    return module, {"img": (1, tokens, channels), "txt": (1, words, channels), "vec": (1, channels), "pe": rotations}


@_block
def wan(operations, channels=64, heads=2, tokens=24, words=7):
    from comfy.ldm.wan.model import WanAttentionBlock

    settings = {"operations": operations}
    module = WanAttentionBlock(
        "t2v_cross_attn", channels, 4 * channels, heads, cross_attn_norm=True, operation_settings=settings
    )
    rotations = (1, tokens, 1, channels // heads // 2, 2, 2)
    return module, {
        "x": (1, tokens, channels),
        "e": (1, 6, channels),
        "freqs": rotations,
        "context": (1, words, channels),
    }


@_block
def vae(operations, batch=1, channels=128, out_channels=64, height=20, width=14):
    from comfy.ldm.modules.diffusionmodules.model import ResnetBlock

    module = ResnetBlock(in_channels=channels, out_channels=out_channels, temb_channels=0)
    return module, {"x": (batch, channels, height, width), "temb": None}


@_block
def esrgan(operations, batch=1, channels=64, height=20, width=14):
    from spandrel.architectures.__arch_helpers.block import RRDB

    return RRDB(channels), {"x": (batch, channels, height, width)}


USUAL_CARDS = {unet_res: "sm_89", unet_transformer: "sm_86", flux: "sm_120", wan: "sm_90", vae: "sm_89"}
"""The default run builds each block for one card. A test that takes the same pair needs no build of its own."""
