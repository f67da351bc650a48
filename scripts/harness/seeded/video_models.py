"""Tiny video models."""

from typing import Any

from .model import SeededModel, Sizes, noise, vision_output
from .tiny import WIDTH, tiny


def _ltx2(*, first_frame: bool, **arguments: Any) -> SeededModel:
    sizes = {
        "num_layers": 2,
        "num_attention_heads": 2,
        "cross_attention_dim": WIDTH,
        "audio_num_attention_heads": 2,
        "audio_cross_attention_dim": WIDTH // 2,
        "caption_channels": WIDTH,
        "connector_num_attention_heads": 2,
        "connector_num_layers": 1,
        "rope_type": "split",
        "causal_temporal_positioning": True,
        "use_middle_indices_grid": True,
    }
    return tiny(
        "LTXAV",
        "lightricks.av_model.LTXAVModel",
        sizes | arguments,
        # The prompt holds the video's channels and then the sound's.
        text=WIDTH + (WIDTH // 2 if arguments.get("caption_proj_before_connector") else WIDTH),
        frames=17,
        streams=lambda size: [size.video(128, 32, 8), [1, 8, size.frames + 1, 16]],
        first_frame=first_frame,
    )


def _minimax_h3(**sampling: Any) -> SeededModel:
    arguments = {
        "hidden_size": WIDTH,
        "num_layers": 2,
        "num_attention_heads": 2,
        "ffn_hidden_size": 2 * WIDTH,
        "text_dim": 320,
        # The templates' checkpoints are pruned: they have a table in place of the time embedder.
        "adaln_curve_grid": 64,
        "time_embed_dim": 16,
    }
    return tiny(
        "MiniMaxH3",
        "minimax.model.MiniMaxH3Model",
        arguments,
        text=320,
        frames=5,
        streams=lambda size: [size.video(24, 16), [1, 32, 2, size.frames + 3]],
        **sampling,
    )


def _wan(config: str, module: str, arguments: dict[str, Any], **sampling: Any) -> SeededModel:
    sizes = {"dim": WIDTH, "num_heads": 2, "ffn_dim": 4 * WIDTH, "num_layers": 2, "text_dim": WIDTH}
    defaults: dict[str, Any] = {"frames": 5, "streams": lambda size: [size.video(16)]}
    return tiny(config, f"wan.{module}", sizes | arguments, **defaults | sampling)


def _wan_picture(size: Sizes) -> dict[str, Any]:
    return {"concat_latent_image": noise(*size.video(16)), "clip_vision_output": vision_output(1, 257, 1280)}


def _one_frame(size: Sizes, channels: int = 16, shrink: int = 8) -> dict[str, Any]:
    return noise(1, channels, 1, size.height // shrink, size.width // shrink)


def _hunyuan(config: str, arguments: dict[str, Any], **sampling: Any) -> SeededModel:
    sizes = {
        "hidden_size": WIDTH,
        "num_heads": 2,
        "context_in_dim": WIDTH,
        "depth": 2,
        "mlp_ratio": 4.0,
        "axes_dim": [16, 56, 56],
        "theta": 256,
        "qkv_bias": True,
        "meanflow": False,
    }
    return tiny(config, "hunyuan_video.model.HunyuanVideo", sizes | arguments, frames=5, **sampling)


VIDEO_MODELS = {
    "ltx2": _ltx2(first_frame=False),
    "ltx2-3": _ltx2(
        first_frame=True, apply_gated_attention=True, cross_attention_adaln=True, caption_proj_before_connector=True
    ),
    "minimax-h3": _minimax_h3(),
    "minimax-h3-keyframe": _minimax_h3(
        extras=lambda size: {"minimax_keyframes": [{"resolved_frame_index": 0, "latent": _one_frame(size, 24, 16)}]}
    ),
    "wan-i2v": _wan("WAN21_I2V", "model.WanModel", {"model_type": "i2v", "in_dim": 36}, extras=_wan_picture),
    "cogvideox": tiny(
        "CogVideoX_T2V",
        "cogvideo.model.CogVideoXTransformer3DModel",
        {"num_attention_heads": 4, "num_layers": 2, "text_embed_dim": WIDTH, "use_rotary_positional_embeddings": True},
        frames=5,
        streams=lambda size: [size.video(16)],
    ),
    "wan-5b": _wan(
        "WAN22_T2V",
        "model.WanModel",
        {"in_dim": 48, "out_dim": 48},
        streams=lambda size: [size.video(48, 16)],
        first_frame=True,
    ),
    "wan-vace": _wan(
        "WAN21_Vace",
        "model.VaceWanModel",
        {"vace_layers": 2, "vace_in_dim": 96},
        extras=lambda size: {"vace_frames": [noise(*size.video(32))]},
    ),
    "wan-camera": _wan(
        "WAN22_Camera",
        "model.CameraWanModel",
        {"model_type": "camera_2.2", "in_dim": 36},
        extras=lambda size: {"camera_conditions": noise(*size.video(24, 1))},
    ),
    "wan-s2v": _wan(
        "WAN22_S2V",
        "model.WanModel_S2V",
        {"audio_dim": 64, "audio_inject_layers": [0, 1]},
        extras=lambda size: {"audio_embed": noise(1, 25, 64, size.frames + 3), "reference_latents": [_one_frame(size)]},
    ),
    "wan-humo": _wan(
        "WAN21_HuMo",
        "model.HumoWanModel",
        {"in_dim": 36},
        extras=lambda size: {
            "audio_embed": noise(1, size.video(16)[2], 8, 5, 1280),
            "reference_latents": [_one_frame(size)],
        },
    ),
    "wan-scail": _wan(
        "WAN21_SCAIL2",
        "model.SCAIL2WanModel",
        {},
        extras=lambda size: {
            "clip_vision_output": vision_output(1, 257, 1280),
            "reference_latents": [_one_frame(size)],
            "pose_video_latent": noise(*size.video(16, 16)),
        },
    ),
    "wan-animate2": _wan(
        "WAN_Animate2",
        "model_animate2.WanAnimate2Model",
        {},
        extras=lambda size: {
            **_wan_picture(size),
            # The latent's first frame is the reference, and has no pose.
            "pose_video_latent": noise(1, 16, (size.frames - 1) // 4, size.height // 8, size.width // 8),
        },
    ),
    "hunyuan-video": _hunyuan(
        "HunyuanVideo",
        {
            "in_channels": 16,
            "out_channels": 16,
            "patch_size": [1, 2, 2],
            "depth_single_blocks": 2,
            "vec_in_dim": 768,
            "guidance_embed": True,
            "byt5": False,
            "use_cond_type_embedding": False,
            "vision_in_dim": None,
            "meanflow_sum": False,
        },
        streams=lambda size: [size.video(16)],
        pooled_width=768,
        masks_text=True,
    ),
    "hunyuan-video-1-5": _hunyuan(
        "HunyuanVideo15",
        {
            "in_channels": 65,
            "out_channels": 32,
            "patch_size": [1, 1, 1],
            "depth_single_blocks": 0,
            "vec_in_dim": None,
            "guidance_embed": False,
            "byt5": True,
            "use_cond_type_embedding": True,
            "vision_in_dim": WIDTH,
            "meanflow_sum": True,
        },
        streams=lambda size: [size.video(32, 16)],
        extras=lambda size: {"clip_vision_output": vision_output(1, 16, WIDTH)},
    ),
    "kandinsky5": tiny(
        "Kandinsky5",
        "kandinsky5.model.Kandinsky5",
        {"model_dim": WIDTH, "ff_dim": 4 * WIDTH, "time_dim": WIDTH, "in_text_dim": WIDTH, "num_visual_blocks": 2},
        pooled_width=768,
        frames=5,
        streams=lambda size: [size.video(16)],
    ),
    "seedvr2": tiny(
        "SeedVR2",
        "seedvr.model.NaDiT",
        {
            # Its window attention is never compiled. The narrower the model, the more of a step that is.
            "vid_dim": 2 * WIDTH,
            "heads": 4,
            "num_layers": 4,
            "mm_layers": 2,
            "norm_eps": 1e-5,
            "mlp_type": "swiglu",
            "vid_out_norm": True,
        },
        text=5120,
        frames=5,
        streams=lambda size: [size.video(16)],
        extras=lambda size: {"condition": noise(*size.video(17))},
    ),
}
