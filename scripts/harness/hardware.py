"""What the servers run on."""

import functools
import platform
import re
from pathlib import Path

import psutil


@functools.cache
def has_gpu() -> bool:
    import torch  # Slow, and most users of the harness need it for nothing else.

    return torch.cuda.is_available()


def cpu_has_bf16() -> bool:
    """Whether torch has fast kernels for it."""
    import torch

    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def hardware_name() -> str:
    if has_gpu():
        import torch

        return torch.cuda.get_device_name()
    return f"{_processor_name()}, {_usable_processors()} logical cores"


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*:\s*(.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1] if match else platform.processor() or platform.machine()


def _usable_processors() -> int | None:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
