"""The device that ComfyUI computes on, and its memory."""

import contextlib
from collections.abc import Iterator

import comfy.model_management
import torch


def has_cuda() -> bool:
    return bool(comfy.model_management.get_torch_device().type == "cuda")


def compiles_fp8(device: torch.device) -> bool:
    return device.type == "cpu" or bool(comfy.model_management.supports_fp8_compute(device))


def is_out_of_memory(error: BaseException) -> bool:
    words = (
        "out of memory",
        "can't allocate memory",
        "cannot allocate memory",
        "bad_alloc",
        "resource_exhausted",
        "vram grow failed",
    )
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(w in str(error).lower() for w in words)


def empty_device_cache() -> None:
    comfy.model_management.soft_empty_cache()


def free_device_bytes(device: torch.device) -> int:
    """What another process could have, so without the blocks that torch keeps for this one."""
    total, kept = comfy.model_management.get_free_memory(device, torch_free_too=True)
    return int(total - kept)


def has_room(device: torch.device, size: int) -> bool:
    """Beside what ComfyUI keeps free for sampling."""
    management = comfy.model_management
    return bool(management.get_free_memory(device) - size > management.minimum_inference_memory())


def make_room(device: torch.device, size: int) -> None:
    """Only the thread that runs prompts may call this."""
    comfy.model_management.free_memory(size, device)
    empty_device_cache()


@contextlib.contextmanager
def reserving_memory(size: int) -> Iterator[None]:
    """Make ComfyUI leave this much more device memory free when it loads models."""
    comfy.model_management.EXTRA_RESERVED_VRAM += size
    try:
        yield
    finally:
        comfy.model_management.EXTRA_RESERVED_VRAM -= size
