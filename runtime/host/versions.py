"""Which ComfyUI and torch this is, and how a worker imports the same."""

import sys
from pathlib import Path
from typing import Any

import comfy.ldm.modules.attention as comfy_attention
import comfy.ops
import torch

from ...contract import packs
from ...contract.messages import Setup
from .torch_private import MISSING

_OLDEST_TORCH = "2.8"
_NEEDED = {comfy.ops: ("cast_bias_weight", "uncast_bias_weight", "run_every_op"), comfy_attention: ("wrap_attn",)}


def not_understood() -> str | None:
    """Why this ComfyUI or its torch is too old or too new for Kiln, if it is."""
    if torch.__version__ < _OLDEST_TORCH:
        return f"Kiln needs torch {_OLDEST_TORCH} or newer, and this is {torch.__version__}"
    if MISSING:
        return f"torch {torch.__version__} has no {MISSING[0]}; update Kiln"
    for module, names in _NEEDED.items():
        for name in names:
            if not hasattr(module, name):
                return f"this ComfyUI has no {module.__name__}.{name}; update Kiln and ComfyUI"
    return None


def comfyui_folder() -> Path:
    return Path(comfy.ops.__file__).parents[1]


def version() -> str:
    return str(getattr(sys.modules.get("comfyui_version"), "__version__", "unknown"))


def worker_setup(device: torch.device) -> Setup:
    """Text arguments are left out: they are paths and addresses, and would end up in reproducers."""
    from comfy.cli_args import args

    arguments: dict[str, Any] = {
        name: value for name, value in vars(args).items() if isinstance(value, (bool, int, float))
    }
    arguments["fast"] = sorted(feature.value for feature in args.fast or ())
    arguments["cpu"] = device.type == "cpu"
    setup: Setup = {"comfyui": str(comfyui_folder()), "arguments": arguments, "pack_folders": list(packs.FOLDERS)}
    if device.type == "cuda":
        setup["allocator"] = torch.cuda.get_allocator_backend()
    return setup
