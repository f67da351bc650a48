"""What CUDA graphs need of ComfyUI."""

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import comfy.ldm.modules.attention as comfy_attention
import comfy.model_management as management
import torch
from comfy.cli_args import args

from ..shield import Original, shielded
from .torch_private import is_on_side_stream

_holders: set[weakref.WeakMethod[Callable[[bool], bool]]] = set()


def obstacle_to_cuda_graphs() -> str:
    """What this server would have to be started with, or without, if anything."""
    if getattr(args, "disable_cuda_graphs", False):
        return "--disable-cuda-graphs turns them off"
    # ComfyUI's other kernels look at free memory, or have never been recorded.
    if comfy_attention.optimized_attention is not comfy_attention.attention_pytorch:
        return "they need --use-pytorch-cross-attention"
    return ""


def is_capturing(device: torch.device) -> bool:
    """Whether ComfyUI is recording a CUDA graph of its own, which would keep addresses that are not Kiln's to give."""
    # Nothing is recorded on the default stream.
    return device.type == "cuda" and is_on_side_stream(device) and torch.cuda.is_current_stream_capturing()


def card_name(device: torch.device | None = None) -> str:
    return torch.cuda.get_device_name(device or management.get_torch_device())


def arithmetic_settings() -> Hashable:
    """Those by which torch chooses the kernels that a graph keeps. Nodes change them from run to run."""
    cuda = torch.backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    # From torch 2.9, the older names raise once the newer ones have been set.
    libraries = cuda.matmul, getattr(torch.backends.cudnn, "conv", torch.backends.cudnn)
    in_fp32 = (getattr(each, "fp32_precision", None) or each.allow_tf32 for each in libraries)
    return *attention, *in_fp32, cuda.matmul.allow_fp16_accumulation, torch.backends.cudnn.enabled


def has_room_without_eviction(device: torch.device, size: int) -> bool:
    """Dynamic VRAM waits for the device to evict pages, even within a recording, where that can end the server."""
    headroom = management.minimum_inference_memory() + getattr(args, "vram_headroom", 0) * (1 << 30)
    return bool(torch.cuda.mem_get_info(device)[0] - size > headroom)


def trim_graph_memory(device: torch.device) -> None:
    """Under cudaMallocAsync the driver keeps the memory of graphs that are gone, and torch never asks for it."""
    if torch.version.cuda and torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        torch.cuda.synchronize(device)
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        driver.cuDeviceGraphMemTrim(device.index or 0)


def when_memory_is_short(give_back: Callable[[bool], bool]) -> None:
    """Call this method whenever ComfyUI asks for more memory than is free.

    It is told whether ComfyUI wants the whole device, and tells whether it had anything to give.
    """
    _watch_freeing()
    _holders.add(weakref.WeakMethod(give_back))


@functools.cache
def _watch_freeing() -> None:
    free_memory = management.free_memory
    management.free_memory = functools.wraps(free_memory)(functools.partial(shielded, _giving_back_first, free_memory))


def _giving_back_first(
    free_memory: Original, memory_required: float, device: torch.device | None, *rest: Any, **keywords: Any
) -> Any:
    if device is not None and memory_required > management.get_free_memory(device):
        is_whole = memory_required > management.get_total_memory(device)
        if sum(give_back(is_whole) for give_back in filter(None, [holder() for holder in _holders])):
            management.soft_empty_cache()
    return free_memory(memory_required, device, *rest, **keywords)
