"""The instruction set extensions of this processor, by torch's names for them."""

import functools
import sys
from pathlib import Path

import torch

_OLDER_PROBES = {
    "avx2": "_is_avx2_supported",
    "avx512_f": "_is_avx512_supported",
    "avx512_bf16": "_is_avx512_bf16_supported",
    "avx512_vnni": "_is_vnni_supported",
    "amx_bf16": "_is_amx_tile_supported",
}


@functools.cache
def cpu_features() -> tuple[str, ...]:
    """All that compiled code may rely on."""
    if hasattr(torch.cpu, "get_capabilities"):
        return tuple(sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True))
    probed = {name for name, probe in _OLDER_PROBES.items() if getattr(torch.cpu, probe)()}
    # An older torch names only a few, and compilers use whatever they find.
    return tuple(sorted(probed | set(cpuinfo("flags").split())))


def cpuinfo(field: str) -> str:
    """What Linux says of the first processor. Empty on other systems."""
    if sys.platform != "linux":
        return ""
    with Path("/proc/cpuinfo").open() as lines:
        return next((line.partition(":")[2] for line in lines if line.startswith(field)), "")
