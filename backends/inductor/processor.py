"""The facts about this CPU that decide which rewrites pay and which machine code can run."""

from __future__ import annotations

import functools
import platform
from dataclasses import dataclass
from pathlib import Path

import torch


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
    if platform.system() == "Linux":
        with Path("/proc/cpuinfo").open() as lines:
            return next((line for line in lines if line.startswith("vendor_id")), "")
    # platform.processor() starts a process everywhere but on Windows.
    return platform.processor() if platform.system() == "Windows" else ""


@functools.cache
def features() -> tuple[str, ...]:
    """The instruction set extensions that compiled code may rely on."""
    return tuple(sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True))


@functools.cache
def this_processor() -> Processor:
    vectors = torch.backends.cpu.get_cpu_capability()
    return Processor(
        vectors=vectors,
        is_amd="AuthenticAMD" in _vendor_text(),
        has_bf16="avx512_bf16" in features(),
        has_vnni=("avx512_vnni" if vectors == "AVX512" else "avx_vnni") in features(),
        has_amx="amx_bf16" in features(),
    )
