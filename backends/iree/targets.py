"""The hardware that an artifact is built for, from a device or from a name."""

import platform
import re
from dataclasses import dataclass

import torch

from ..interface import UnsupportedError

_VULKAN_FAMILIES = ("rdna1", "rdna2", "rdna3", "rdna4", "pascal", "turing", "ampere", "ada", "valhall", "adreno")
_VALID_FORMS = (
    "cpu (this processor), an NVIDIA architecture such as sm_86, an AMD one such as gfx942 or gfx1100, "
    f"vulkan (any card), or vulkan:FAMILY with one of {', '.join(_VULKAN_FAMILIES)}"
)


@dataclass(frozen=True)
class Target:
    kind: str
    """cpu, cuda, hip or vulkan."""
    chip: str = ""

    @property
    def driver(self) -> str:
        """The runtime's name for this kind of device."""
        return "local-task" if self.kind == "cpu" else self.kind

    def compiler_flags(self) -> list[str]:
        if self.kind == "cpu":
            return [
                "--iree-hal-target-device=local",
                "--iree-hal-local-target-device-backends=llvm-cpu",
                "--iree-llvmcpu-target-cpu=host",
                "--iree-llvmcpu-stack-allocation-limit=524288",
            ]
        option = {"cuda": "cuda", "hip": "rocm", "vulkan": "vulkan"}[self.kind]
        return [f"--iree-hal-target-device={self.kind}", *([f"--iree-{option}-target={self.chip}"] if self.chip else [])]

    def describe(self) -> str:
        if self.kind != "cpu":
            return f"{self.kind} {self.chip}".strip()
        features = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
        return " ".join(["cpu", platform.machine(), *features])


def find_target(device: torch.device, name: str | None = None) -> Target:
    name = _name_of(device) if name is None else name
    if name == "cpu":
        return Target("cpu")
    if re.fullmatch(r"sm_\d{2,3}", name):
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
