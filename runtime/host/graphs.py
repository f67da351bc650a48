"""What CUDA graphs need of ComfyUI."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention as comfy_attention
import comfy.model_management as management
import torch
from comfy.cli_args import args

_holders: set[weakref.WeakMethod[Callable[[], bool]]] = set()


def obstacle_to_cuda_graphs() -> str:
    """What this server would have to be started with, or without, if anything."""
    if getattr(args, "disable_cuda_graphs", False):
        return "--disable-cuda-graphs turns CUDA graphs off"
    # ComfyUI's other kernels look at free memory, or have never been recorded.
    if comfy_attention.optimized_attention is not comfy_attention.attention_pytorch:
        return "CUDA graphs need --use-pytorch-cross-attention"
    return ""


def is_capturing(device: torch.device) -> bool:
    """Whether ComfyUI is recording a CUDA graph of its own, which would keep addresses that are not Kiln's to give."""
    # Nothing is recorded on the default stream, and torch knows the stream without asking the driver.
    is_on_side_stream = device.type == "cuda" and torch._C._cuda_getCurrentRawStream(device.index or 0)
    return bool(is_on_side_stream) and torch.cuda.is_current_stream_capturing()


def when_memory_is_short(give_back: Callable[[], bool]) -> None:
    """Call this method whenever ComfyUI is about to unload models. It tells whether it had anything to give."""
    _watch_freeing()
    _holders.add(weakref.WeakMethod(give_back))


@functools.cache
def _watch_freeing() -> None:
    free_memory = management.free_memory

    @functools.wraps(free_memory)
    def giving_back_first(memory_required: float, device: torch.device | None, *rest: Any, **keywords: Any) -> Any:
        is_short = device is not None and memory_required > management.get_free_memory(device)
        if is_short and sum(give_back() for give_back in filter(None, [holder() for holder in _holders])):
            management.soft_empty_cache()
        return free_memory(memory_required, device, *rest, **keywords)

    management.free_memory = giving_back_first
