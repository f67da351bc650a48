"""A node pack for the models of published size: their loader, and a way to run short of VRAM."""

import json
import sys
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import torch
from aiohttp import web
from server import PromptServer

_HELD_CHUNK_BYTES = 64 << 20
_held: list[torch.Tensor] = []


def _load_repeated(path: str, **options: Any) -> Any:
    stored = comfy.utils.load_torch_file(path)
    sources = json.loads(Path(path).with_suffix(".json").read_text(encoding="utf-8"))
    tensors = {name: stored[source] for name, source in sources.items()}
    if (model := comfy.sd.load_diffusion_model_state_dict(tensors, **options)) is None:
        raise ValueError(f"ComfyUI does not recognise {path}")
    # Under dynamic VRAM, TorchCompileModel loads a copy of its own through this.
    model.cached_patcher_init = (_load_repeated, (path,))
    return model


class LoadRepeated:
    """UNETLoader for a file that holds only the first blocks of each stack. Each block gets VRAM of its own."""

    CATEGORY = "benchmark"
    FUNCTION = "load"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"unet_name": (folder_paths.get_filename_list("diffusion_models"),)}}

    def load(self, unet_name: str) -> tuple[Any]:
        return (_load_repeated(folder_paths.get_full_path_or_raise("diffusion_models", unet_name)),)


class HoldMemory:
    """Imitates a small card: takes all of the free VRAM but `leave_gb`, until the server ends."""

    CATEGORY = "benchmark"
    FUNCTION = "hold"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"leave_gb": ("FLOAT",)}}

    def hold(self, leave_gb: float) -> tuple[()]:
        comfy.model_management.unload_all_models()
        comfy.model_management.soft_empty_cache()
        if (device := comfy.model_management.get_torch_device()).type == "cuda":
            # An asynchronous allocator hands its memory back only then.
            torch.cuda.synchronize(device)
            chunks = int(torch.cuda.mem_get_info(device)[0] - leave_gb * 2**30) // _HELD_CHUNK_BYTES
            _held.extend(torch.zeros(_HELD_CHUNK_BYTES, dtype=torch.uint8, device=device) for _ in range(chunks))
        return ()


@PromptServer.instance.routes.get("/benchmark/state")
async def _state(_: web.Request) -> web.Response:
    """How much of the model that ran last is on the card, and how many graphs torch.compile has made."""
    # ComfyUI drops a model after its prompt when RAM runs short.
    patcher: Any = next((loaded.model for loaded in comfy.model_management.current_loaded_models), None)
    is_on_card = patcher is not None and patcher.load_device.type != "cpu"
    dynamo = sys.modules.get("torch._dynamo.utils")
    return web.json_response(
        {
            # Dynamic VRAM counts whole pages, which can be more than the weights.
            "on_card": min(1.0, patcher.loaded_size() / patcher.model_size()) if is_on_card else None,
            "graphs": dynamo.counters["stats"]["unique_graphs"] if dynamo else 0,
        }
    )


NODE_CLASS_MAPPINGS = {
    "BenchmarkHoldMemory": HoldMemory,
    "BenchmarkLoadRepeated": LoadRepeated,
}
