"""A decoder that walks a block's layers, and an upscaler that runs out of memory."""

import comfy.model_management
import torch
from comfy.ldm.modules.diffusionmodules.model import ResnetBlock

LARGEST_TILE = 256


def _walk(block, x):
    h = block.conv1(block.swish(block.norm1(x)))
    h = block.conv2(block.swish(block.norm2(h)))
    return h + (block.nin_shortcut(x) if block.in_channels != block.out_channels else x)


def _walking_decoder(decoder, z):
    """As tiled decoders do, which share each norm's statistics among their tiles."""
    layers = [decoder.conv_in, decoder.mid.block_1, decoder.mid.attn_1, decoder.mid.block_2]
    for level in reversed(decoder.up):
        layers += [*level.block, *([level.upsample] if hasattr(level, "upsample") else [])]
    for layer in layers:
        z = _walk(layer, z) if isinstance(layer, ResnetBlock) else layer(z)
    return decoder.conv_out(torch.nn.functional.silu(decoder.norm_out(z)))


class WalkingDecode:
    CATEGORY = "test"
    FUNCTION = "decode"
    RETURN_TYPES = ("IMAGE",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"vae": ("VAE",), "samples": ("LATENT",)}}

    def decode(self, vae, samples):
        decoder = vae.first_stage_model.decoder
        decoder.forward = lambda z, **_: _walking_decoder(decoder, z)
        try:
            return (vae.decode(samples["samples"]),)
        finally:
            del decoder.forward


class ShortOfMemory:
    """Changes the loaded upscaler for good: a large tile ends as it would on a card that is full."""

    CATEGORY = "test"
    FUNCTION = "limit"
    RETURN_TYPES = ("UPSCALE_MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("UPSCALE_MODEL",)}}

    def limit(self, model):
        call = model._call_fn

        def limited(network, tile):
            result = call(network, tile)
            if max(tile.shape) > LARGEST_TILE:
                print("The tile was too large.", flush=True)
                raise comfy.model_management.OOM_EXCEPTION("out of memory")
            return result

        model._call_fn = limited
        return (model,)


NODE_CLASS_MAPPINGS = {"TestWalkingDecode": WalkingDecode, "TestShortOfMemory": ShortOfMemory}
