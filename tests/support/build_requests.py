"""Build requests for ComfyUI's own blocks, as a server would make them. No weight is ever allocated."""

import torch

from comfyui_kiln.contract.card import typical_card
from comfyui_kiln.contract.values import dtype_name
from support.comfy import import_comfyui

import_comfyui()

from comfy.ldm.flux.layers import DoubleStreamBlock  # noqa: E402
from comfy.ldm.modules.attention import CrossAttention, SpatialTransformer  # noqa: E402
from comfy.ldm.modules.diffusionmodules import model as vae  # noqa: E402
from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock  # noqa: E402
from comfy.ldm.wan.model import WanAttentionBlock  # noqa: E402
from comfy.ops import disable_weight_init as ops  # noqa: E402

from comfyui_kiln.runtime.artifacts.guards import describe_options  # noqa: E402
from comfyui_kiln.runtime.blocks.block import Block  # noqa: E402
from comfyui_kiln.runtime.blocks.call import Call  # noqa: E402

CARD = typical_card("sm_89")


def request_for(module, dtype=torch.float32, **arguments):
    """A tuple among the arguments is the shape of a tensor."""
    meta = torch.device("meta")
    tensors = {
        name: torch.empty(value, dtype=torch.float32 if name in ("pe", "freqs") else dtype, device=meta)
        for name, value in arguments.items()
        if isinstance(value, tuple)
    }
    call = Call(type(module), (), arguments | tensors)
    block = Block(module.to(meta, dtype), dtype, meta)
    assert block.obstacle is None
    return {
        "region": type(module).__name__,
        "device": "cpu",
        "skeleton": block.skeleton,
        "call": call.spec,
        "inputs": [(list(shape), dtype_name(dtype)) for shape, dtype in call.layout],
        "weights": [(list(shape), dtype_name(dtype)) for shape, dtype in block.weights.layout()],
        "options": describe_options(call.options),
        "opaque_attention": False,
    }


def on_gpu(request):
    return {**request, "device": "cuda:0"}


def task_for(request, dynamic=None, **fields):
    dynamic = dynamic or [[] for _ in request["inputs"]]
    usual = {"backend": "inductor", "recipe": "wrapper", "flags": [], "target": None, "cut": None}
    return {"request": request, "dynamic": dynamic, **usual, **fields}


def wan(width=64, heads=2, hidden=128, tokens=24, dtype=torch.float32):
    with torch.device("meta"):
        settings = {"operations": ops}
        module = WanAttentionBlock("t2v_cross_attn", width, hidden, heads, operation_settings=settings)
    rotations = (1, tokens, 1, width // heads // 2, 2, 2)
    shapes = {"x": (1, tokens, width), "e": (1, 1, 6, width), "freqs": rotations, "context": (1, 512, width)}
    return request_for(module, dtype, **shapes, transformer_options={})


def flux(dtype=torch.float32, width=64, heads=2, tokens=24, words=7):
    with torch.device("meta"):
        module = DoubleStreamBlock(width, heads, 4.0, qkv_bias=True, operations=ops)
    rotations = (1, 1, tokens + words, width // heads // 2, 2, 2)
    shapes = {"img": (1, tokens, width), "txt": (1, words, width), "vec": (1, width), "pe": rotations}
    return request_for(module, dtype, **shapes, transformer_options={})


def unet_residual(dtype=torch.float32):
    return request_for(ResBlock(32, 16, 0.0, 32, operations=ops), dtype, x=(2, 32, 8, 6), emb=(2, 16))


def unet_transformer(dtype=torch.float32):
    module = SpatialTransformer(64, 2, 32, context_dim=48, operations=ops)
    return request_for(module, dtype, x=(2, 64, 6, 5), context=(2, 77, 48), transformer_options={})


def sdxl_transformer(dtype):
    """Its deepest, at 1024×1024."""
    with torch.device("meta"):
        module = SpatialTransformer(1280, 20, 64, depth=10, context_dim=2048, use_linear=True, operations=ops)
    return request_for(module, dtype, x=(2, 1280, 32, 32), context=(2, 77, 2048), transformer_options={})


def masked_attention(dtype, precision=torch.float32):
    module = CrossAttention(16, 24, 2, 8, attn_precision=precision, operations=ops)
    return request_for(module, dtype, x=(2, 12, 16), context=(2, 7, 24), mask=(2, 1, 7), transformer_options={})


def vae_attention(width=512, dtype=torch.float32, function="pytorch_attention"):
    module = vae.AttnBlock(width)
    module.optimized_attention = getattr(vae, function)
    return request_for(module, dtype, x=(1, width, 4, 4))
