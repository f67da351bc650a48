"""Tiny image models."""

from typing import Any

from .model import SeededModel, full_mask, noise, ones, token_ids
from .tiny import WIDTH, tiny

_FLUX = {
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": 2,
    "hidden_size": WIDTH,
    "num_heads": 2,
    "context_in_dim": WIDTH,
    "vec_in_dim": None,
    "depth": 2,
    "depth_single_blocks": 2,
    "axes_dim": [16, 56, 56],
    "theta": 10000,
    "mlp_ratio": 4.0,
    "qkv_bias": True,
    "txt_ids_dims": [],
}
_CHROMA = _FLUX | {"in_dim": 64, "out_dim": WIDTH, "hidden_dim": WIDTH, "n_layers": 2}
_QWEN = {"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": WIDTH}
# Heads of 120 channels, with fewer for keys than for queries.
_OMNIGEN = {"hidden_size": 240, "num_attention_heads": 2, "num_kv_heads": 1, "num_layers": 2, "axes_dim_rope": [40] * 3}


def _on_flux2_latents(config: str, module: str, arguments: dict[str, Any], **sampling: Any) -> SeededModel:
    return tiny(config, module, arguments, streams=lambda size: [size.image(128, 16)], **sampling)


IMAGE_MODELS = {
    "hidream": tiny(
        "HiDream",
        "hidream.model.HiDreamImageTransformer2DModel",
        {
            "patch_size": 2,
            "in_channels": 16,
            "num_layers": 2,
            "num_single_layers": 2,
            "num_attention_heads": 2,
            "caption_channels": [WIDTH, WIDTH],
            "text_emb_dim": WIDTH,
            "axes_dims_rope": [64, 32, 32],
            "llama_layers": [0, 1, 2, 3],
        },
        pooled_width=WIDTH,
        extras=lambda size: {"conditioning_llama3": noise(1, 4, size.tokens, WIDTH)},
    ),
    "hidream-o1": tiny(
        "HiDreamO1",
        "hidream_o1.model.HiDreamO1Transformer",
        {
            "text_config_overrides": {
                "hidden_size": WIDTH,
                "intermediate_size": 4 * WIDTH,
                "num_hidden_layers": 2,
                "num_attention_heads": 4,
                "num_key_value_heads": 2,
            },
            "vision_config_overrides": {"hidden_size": 64, "intermediate_size": 64, "depth": 1, "num_heads": 2},
        },
        streams=lambda size: [size.image(3, 1)],
        extras=lambda size: {"text_input_ids": token_ids(1, size.tokens)},
    ),
    "anima": tiny(
        "Anima",
        "anima.model.Anima",
        {
            "max_img_h": 240,
            "max_img_w": 240,
            "max_frames": 128,
            "in_channels": 16,
            "out_channels": 16,
            "patch_spatial": 2,
            "patch_temporal": 1,
            "model_channels": WIDTH,
            "num_blocks": 2,
            "num_heads": 2,
            "pos_emb_cls": "rope3d",
            "use_adaln_lora": True,
            "rope_enable_fps_modulation": False,
        },
        # Its text adapter comes in one size.
        text=1024,
        extras=lambda size: {"t5xxl_ids": token_ids(size.tokens + 3), "t5xxl_weights": ones(size.tokens + 3)},
    ),
    "qwen-image-edit": tiny(
        "QwenImage",
        "qwen_image.model.QwenImageTransformer2DModel",
        _QWEN | {"default_ref_method": "index_timestep_zero"},
        extras=lambda size: {"reference_latents": [noise(*size.video(16))]},
    ),
    "mage-flow": _on_flux2_latents("MageFlow", "mage_flow.model.MageFlowTransformer2DModel", _QWEN),
    "longcat": tiny("LongCatImage", "flux.model.Flux", _FLUX | {"guidance_embed": False, "txt_ids_dims": [1, 2]}),
    "ovis": tiny(
        "FluxSchnell",
        "flux.model.Flux",
        _FLUX | {"guidance_embed": False, "txt_ids_dims": [1, 2], "yak_mlp": True, "txt_norm": True},
    ),
    "chroma": tiny("Chroma", "chroma.model.Chroma", _CHROMA | {"in_channels": 64, "out_channels": 64}),
    "chroma-radiance": tiny(
        "ChromaRadiance",
        "chroma_radiance.model.ChromaRadiance",
        _CHROMA
        | {
            "in_channels": 3,
            "out_channels": 3,
            "patch_size": 16,
            "nerf_hidden_size": 16,
            "nerf_mlp_ratio": 4,
            "nerf_depth": 2,
            "nerf_max_freqs": 4,
            "nerf_tile_size": 512,
            "nerf_final_head_type": "conv",
            "nerf_embedder_dtype": None,
            "use_x0": False,
            "use_sequential_txt_ids": False,
        },
        streams=lambda size: [size.image(3, 1)],
    ),
    "lumina2": tiny(
        "Lumina2",
        "lumina.model.NextDiT",
        {
            "in_channels": 16,
            "dim": 384,
            "cap_feat_dim": WIDTH,
            "n_layers": 2,
            "n_heads": 4,
            "n_kv_heads": 2,
            "qk_norm": True,
            "axes_dims": [32, 32, 32],
            "axes_lens": [300, 512, 512],
        },
    ),
    "omnigen2": tiny(
        "Omnigen2",
        "omnigen.omnigen2.OmniGen2Transformer2DModel",
        _OMNIGEN | {"text_feat_dim": WIDTH},
        extras=lambda size: {"attention_mask": full_mask(1, size.tokens)},
    ),
    "boogu": tiny(
        "Boogu",
        "boogu.model.BooguTransformer2DModel",
        _OMNIGEN | {"instruction_feat_dim": WIDTH, "num_double_stream_layers": 2},
        extras=lambda size: {
            "attention_mask": full_mask(1, size.tokens),
            "reference_latents": [noise(*size.image(16))],
        },
    ),
    "krea2": tiny(
        "Krea2",
        "krea2.model.SingleStreamDiT",
        {"features": 512, "heads": 4, "kvheads": 2, "layers": 2, "txtdim": WIDTH, "txtheads": 2, "txtkvheads": 2},
        # Twelve layers of the text encoder, side by side.
        text=12 * WIDTH,
    ),
    "ernie": _on_flux2_latents(
        "ErnieImage",
        "ernie.model.ErnieImageModel",
        {"hidden_size": WIDTH, "num_attention_heads": 2, "num_layers": 2, "ffn_hidden_size": 768, "text_in_dim": 320},
        text=320,
    ),
    "ideogram4": _on_flux2_latents(
        "Ideogram4",
        "ideogram4.model.Ideogram4Transformer2DModel",
        {"num_layers": 2, "num_attention_heads": 2, "intermediate_size": 1024, "llm_features_dim": WIDTH},
    ),
    "lens": _on_flux2_latents(
        "Lens",
        "lens.model.LensTransformer2DModel",
        {"num_layers": 2, "num_attention_heads": 4, "enc_hidden_dim": WIDTH},
        # Four layers of the text encoder, side by side.
        text=4 * WIDTH,
    ),
    "joyimage": tiny(
        "JoyImage",
        "joyimage.model.JoyImageTransformer3DModel",
        {"hidden_size": WIDTH, "num_attention_heads": 2, "text_dim": WIDTH, "num_layers": 2},
        extras=lambda size: {"reference_latents": [noise(*size.video(16))]},
    ),
    "pixeldit": tiny(
        "PixelDiTT2I",
        "pixeldit.model.PixDiT_T2I",
        {
            "hidden_size": WIDTH,
            "num_groups": 4,
            "patch_depth": 2,
            "pixel_hidden_size": 4,
            "pixel_attn_hidden_size": 144,
            "pixel_num_groups": 2,
            "txt_embed_dim": WIDTH,
        },
        streams=lambda size: [size.image(3, 1)],
    ),
}
