"""What the servers run on."""

import functools
import platform
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import psutil


class Card(Protocol):
    """A card that only some processes see, such as the tests' mock."""

    @property
    def python(self) -> Sequence[str]:
        """The command that runs Python on it."""


_make_card: Callable[[Path], Card] | None = None


def give_every_server_a_card(make_card: Callable[[Path], Card] | None) -> None:
    """From now on this machine counts as having a GPU. `make_card` is given a folder for each server's own."""
    global _make_card
    _make_card = make_card


def new_card(folder: Path) -> Card | None:
    return _make_card(folder) if _make_card else None


def has_gpu() -> bool:
    return _make_card is not None or _has_real_gpu()


@functools.cache
def _has_real_gpu() -> bool:
    import torch  # Slow, and most users of the harness need it for nothing else.

    return torch.cuda.is_available()


def cpu_has_bf16() -> bool:
    """Whether torch has fast kernels for it."""
    import torch

    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def hardware_name() -> str:
    if _make_card:
        return f"a mock card beside {_processor_name()}"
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
