"""The hardware that an artifact is built for, from a device or from a name."""

import platform
import re
from dataclasses import dataclass

import torch

from ...system.cpu_features import cpu_features
from ..interface import UnsupportedError

WORKER_STACK_BYTES = 1 << 20
"""Of each of IREE's CPU threads. Kiln's kernels keep their tiles on the stack."""

_NVIDIA_ARCHITECTURES = (60, 61, 70, 75, 80, 86, 89)
"""Those that IREE describes and that its default PTX version covers."""
_PORTABLE_VULKAN = (
    '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {'
    'iree_codegen.target_info = #iree_gpu.target<arch = "", features = "spirv:v1.6,cap:Shader", wgp = <'
    "compute = fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = none, "
    "subgroup_size_choices = [64], max_workgroup_sizes = [128, 128, 64], max_thread_count_per_workgroup = 128, "
    "max_workgroup_memory_bytes = 16384, max_workgroup_counts = [65535, 65535, 65535]>>}>]>"
)
"""Vulkan's minimum limits, with the narrow and wide types that desktop cards have and IREE's default profile lacks."""
_VULKAN_FAMILIES = ("rdna1", "rdna2", "rdna3", "rdna4", "pascal", "turing", "ampere", "ada", "valhall", "adreno")
_VALID_FORMS = (
    "cpu (this processor), an NVIDIA architecture from sm_60 on such as sm_86, an AMD one such as gfx942 or gfx1100, "
    f"vulkan (any card), or vulkan:FAMILY with one of {', '.join(_VULKAN_FAMILIES)}"
)


@dataclass(frozen=True)
class Target:
    kind: str
    """cpu, cuda, hip or vulkan."""
    chip: str = ""

    def compiler_flags(self) -> list[str]:
        if self.kind == "cpu":
            return [
                "--iree-hal-target-device=local",
                "--iree-hal-local-target-device-backends=llvm-cpu",
                "--iree-llvmcpu-target-cpu=host",
            ]
        if self.kind == "cuda":
            # The artifact holds PTX, which the driver compiles for any later architecture too.
            known = max(number for number in _NVIDIA_ARCHITECTURES if number <= int(self.chip.removeprefix("sm_")))
            return ["--iree-hal-target-device=cuda", f"--iree-cuda-target=sm_{known}"]
        if self.kind == "hip":
            return ["--iree-hal-target-device=hip", f"--iree-rocm-target={self.chip}"]
        if self.chip:
            return ["--iree-hal-target-device=vulkan", f"--iree-vulkan-target={self.chip}"]
        return [f"--iree-hal-target-device={_PORTABLE_VULKAN}"]

    def describe(self) -> str:
        if self.kind != "cpu":
            return f"{self.kind} {self.chip}".strip()
        return " ".join(["cpu", platform.machine(), *cpu_features()])


def find_target(device: torch.device, name: str | None = None) -> Target:
    name = _name_of(device) if name is None else name
    if name == "cpu":
        return Target("cpu")
    if re.fullmatch(r"sm_\d{2,3}", name) and int(name.removeprefix("sm_")) >= _NVIDIA_ARCHITECTURES[0]:
        return Target("cuda", name)
    if re.fullmatch(r"gfx\d{1,2}[\da-f]{2}", name):
        return Target("hip", name)
    if name in ("vulkan", *(f"vulkan:{family}" for family in _VULKAN_FAMILIES)):
        return Target("vulkan", name.partition(":")[2])
    raise UnsupportedError(f"IREE has no target named {name!r}. Name {_VALID_FORMS}.")


def _name_of(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    if device.type != "cuda":
        raise UnsupportedError(f"IREE cannot share tensors with torch's {device.type} device")
    gpu = torch.cuda.get_device_properties(device)
    # ROCm appends modes, as in gfx942:sramecc+:xnack-.
    return str(gpu.gcnArchName).partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
