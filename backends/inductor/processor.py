"""The facts about this CPU that decide which rewrites pay and which machine code can run."""

from __future__ import annotations

import functools
import platform
from dataclasses import dataclass

import torch

from ...system.cpu_features import cpu_features, cpuinfo


@dataclass(frozen=True)
class Processor:
    vectors: str
    """torch's name for the vector instructions in use, such as AVX2 or AVX512."""
    is_amd: bool
    has_bf16: bool
    """Whether it has AVX-512's bf16 dot products."""
    has_vnni: bool
    """Whether it has int8 dot products as wide as `vectors`."""
    has_amx: bool

    @property
    def is_x86(self) -> bool:
        return self.vectors in ("AVX2", "AVX512")


def _vendor_text() -> str:
    # platform.processor() starts a process everywhere but on Windows.
    return platform.processor() if platform.system() == "Windows" else cpuinfo("vendor_id")


@functools.cache
def this_processor() -> Processor:
    vectors = torch.backends.cpu.get_cpu_capability()
    return Processor(
        vectors=vectors,
        is_amd="AuthenticAMD" in _vendor_text(),
        has_bf16="avx512_bf16" in cpu_features(),
        has_vnni=("avx512_vnni" if vectors == "AVX512" else "avx_vnni") in cpu_features(),
        has_amx="amx_bf16" in cpu_features(),
    )
