"""ComfyUI's classes, with the arguments that its loaders work out from a file of these shapes."""

from dataclasses import replace

from .comfy_class import ComfyClass

_HEAD_WIDTH = 128


def sd3(depth: int) -> ComfyClass:
    """The width is 64 times the depth."""
    context = {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 64 * depth}}
    arguments = {
        "input_size": None,
        "in_channels": 16,
        "depth": depth,
        "adm_in_channels": 2048,
        "context_embedder_config": context,
        "num_patches": 192**2,
        "pos_embed_max_size": 192,
        "qk_norm": "rms",
        "x_block_self_attn_layers": [0],
    }
    return ComfyClass("comfy.ldm.modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper", arguments, 4096)


def flux2(heads: int, context_width: int) -> ComfyClass:
    arguments = {
        "in_channels": 128,
        "out_channels": 128,
        "patch_size": 1,
        "hidden_size": heads * _HEAD_WIDTH,
        "num_heads": heads,
        "context_in_dim": context_width,
        "vec_in_dim": None,
        "depth": 1,
        "depth_single_blocks": 1,
        "axes_dim": [32, 32, 32, 32],
        "theta": 2000,
        "mlp_ratio": 3.0,
        "mlp_silu_act": True,
        "global_modulation": True,
        "guidance_embed": False,
        "qkv_bias": False,
        "ops_bias": False,
    }
    return ComfyClass(
        "comfy.ldm.flux.model.Flux",
        arguments,
        context_width,
        newer={"txt_ids_dims": [3]},
        renamed=(("_norm.weight", "_norm.scale"),),
    )


def wan(heads: int, hidden_width: int, depth: int = 2) -> ComfyClass:
    arguments = {"dim": heads * _HEAD_WIDTH, "num_heads": heads, "ffn_dim": hidden_width, "num_layers": depth}
    return ComfyClass("comfy.ldm.wan.model.WanModel", arguments, 4096)


# ComfyUI reads nothing but the depth from the file.
QWEN_IMAGE = ComfyClass("comfy.ldm.qwen_image.model.QwenImageTransformer2DModel", {"num_layers": 1}, 3584)

# ComfyUI knows Z-Image by its width, and always gives it four refiner blocks.
Z_IMAGE = ComfyClass(
    "comfy.ldm.lumina.model.NextDiT",
    {
        "in_channels": 16,
        "dim": 3840,
        "cap_feat_dim": 2560,
        "n_layers": 1,
        "n_heads": 30,
        "n_kv_heads": 30,
        "qk_norm": True,
        "axes_dims": [32, 48, 48],
        "axes_lens": [1536, 512, 512],
        "ffn_dim_multiplier": 8 / 3,
        "z_image_modulation": True,
        "pad_tokens_multiple": 32,
    },
    2560,
)

LTX_VIDEO = ComfyClass(
    "comfy.ldm.lightricks.model.LTXVModel",
    {"num_layers": 2, "attention_head_dim": 16, "cross_attention_dim": 32 * 16},
    4096,
)

SD_VAE = ComfyClass(
    "comfy.ldm.models.autoencoder.AutoencoderKL",
    {
        "embed_dim": 4,
        "ddconfig": {
            "double_z": True,
            "z_channels": 4,
            "resolution": 256,
            "in_channels": 3,
            "out_ch": 3,
            "ch": 128,
            "ch_mult": [1, 2, 4, 4],
            "num_res_blocks": 2,
            "attn_resolutions": [],
        },
    },
    takes_operations=False,
)

FLUX_VAE = replace(SD_VAE, arguments={"embed_dim": 16, "ddconfig": {**SD_VAE.arguments["ddconfig"], "z_channels": 16}})

WAN_VAE = ComfyClass(
    "comfy.ldm.wan.vae.WanVAE",
    {"dim": 96, "z_dim": 16, "temperal_downsample": [False, True, True]},
    takes_operations=False,
)
