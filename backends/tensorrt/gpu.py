"""What TensorRT needs of a device, and what an engine depends on."""

import torch

from ..interface import UnsupportedError

_OLDEST_CAPABILITY = (7, 5)
_LARGEST_WORKSPACE = 2 * 2**30
_WORKSPACE_SHARE = 8


def is_nvidia(device: torch.device) -> bool:
    # ROCm's devices are called cuda too.
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.is_available()


def require_support(device: torch.device, target: str | None) -> None:
    if target is not None:
        raise UnsupportedError("TensorRT times its kernels on the GPU, so it cannot build for another machine")
    if device.type != "cuda":
        raise UnsupportedError(f"TensorRT needs an NVIDIA GPU, and this model runs on {device.type}")
    if not is_nvidia(device):
        raise UnsupportedError("TensorRT needs an NVIDIA GPU, and torch sees none")
    gpu = torch.cuda.get_device_properties(device)
    if (gpu.major, gpu.minor) < _OLDEST_CAPABILITY:
        raise UnsupportedError(f"TensorRT needs an NVIDIA GPU from the RTX 20 or GTX 16 series on, not a {gpu.name}")


def describe_gpu(device: torch.device) -> str:
    """Kernels are chosen for one model of card, and not just for its architecture."""
    if not is_nvidia(device):
        return "none"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs"


def workspace_limit(device: torch.device) -> int:
    """The most scratch memory that a kernel may ask for. TensorRT's own limit is the whole card."""
    if not is_nvidia(device):
        return 0
    return min(_LARGEST_WORKSPACE, int(torch.cuda.get_device_properties(device).total_memory) // _WORKSPACE_SHARE)
