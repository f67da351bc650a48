"""Tiny models of sound and of meshes, whose latents are sequences."""

from .model import noise, token_ids
from .tiny import WIDTH, tiny

_SECONDS = "conditioner.conditioners.seconds_total.embedder.embedding.1"

SEQUENCE_MODELS = {
    "ace-step": tiny(
        "ACEStep",
        "ace.model.ACEStepTransformer2DModel",
        {
            "num_layers": 2,
            "inner_dim": WIDTH,
            "num_attention_heads": 2,
            "attention_head_dim": 128,
            "mlp_ratio": 2.5,
            "text_embedding_dim": WIDTH,
        },
        streams=lambda size: [[1, 8, 16, size.length]],
        extras=lambda size: {"conditioning_lyrics": token_ids(1, size.tokens // 2)},
    ),
    "ace-step-1-5": tiny(
        "ACEStep15",
        "ace.ace_step15.AceStepConditionGenerationModel",
        {
            "hidden_size": WIDTH,
            "intermediate_size": 3 * WIDTH,
            "num_heads": 2,
            "num_kv_heads": 1,
            "num_dit_layers": 2,
            "encoder_hidden_size": WIDTH,
            "encoder_intermediate_size": 3 * WIDTH,
            "encoder_num_heads": 2,
            "num_lyric_layers": 2,
            "num_timbre_layers": 2,
            "text_hidden_dim": WIDTH,
            "fsq_dim": WIDTH,
        },
        streams=lambda size: [[1, 64, size.length]],
        extras=lambda size: {"conditioning_lyrics": noise(1, size.tokens // 2, WIDTH)},
    ),
    "stable-audio": tiny(
        "StableAudio",
        "audio.dit.AudioDiffusionTransformer",
        {"embed_dim": WIDTH, "num_heads": 4, "depth": 2, "project_cond_tokens": True},
        text=768,
        beside={
            f"conditioner.conditioners.seconds_{which}.embedder.embedding.{name}": shape
            for which in ("start", "total")
            for name, shape in {"0.weights": [128], "1.weight": [768, 257], "1.bias": [768]}.items()
        },
        streams=lambda size: [[1, 64, size.length]],
    ),
    "stable-audio3": tiny(
        "StableAudio3",
        "audio.dit.AudioDiffusionTransformer",
        {
            "io_channels": 256,
            "embed_dim": WIDTH,
            "num_heads": 4,
            "depth": 2,
            "global_cond_dim": 768,
            "project_cond_tokens": True,
            "num_memory_tokens": 8,
            "attn_kwargs": {"qk_norm": "rms", "differential": True},
            "norm_type": "rms_norm",
            "timestep_features_type": "expo",
            "local_add_cond_dim": 257,
            "global_cond_shared_embed": True,
            "global_cond_type": "adaLN",
        },
        text=768,
        beside={f"{_SECONDS}.weight": [768, 256], f"{_SECONDS}.bias": [768]},
        streams=lambda size: [[1, 256, size.length]],
    ),
    "hunyuan3d": tiny(
        "Hunyuan3Dv2",
        "hunyuan3d.model.Hunyuan3Dv2",
        {"hidden_size": WIDTH, "num_heads": 4, "context_in_dim": WIDTH, "depth": 2, "depth_single_blocks": 2},
        renamed=(("_norm.weight", "_norm.scale"),),
        streams=lambda size: [[1, 64, size.length]],
    ),
    "hunyuan3d-2-1": tiny(
        "Hunyuan3Dv2_1",
        "hunyuan3dv2_1.hunyuandit.HunYuanDiTPlain",
        {
            "hidden_size": WIDTH,
            "num_heads": 2,
            "context_dim": WIDTH,
            "depth": 3,
            "num_moe_layers": 1,
            "guidance_cond_proj_dim": None,
        },
        cfg=4.0,
        streams=lambda size: [[1, 64, size.length]],
    ),
}
