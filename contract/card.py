"""An NVIDIA card as plain data, so that a process which cannot see it can still compile for it."""

import functools
import re
from typing import Any

import torch

Card = dict[str, Any]
"""What `torch.cuda.get_device_properties` gives, as JSON."""

_KIB = 1024
_TYPICAL = {
    # Multiprocessors, and the threads and KiB of shared memory of each.
    "sm_75": (46, 1024, 64),
    "sm_80": (108, 2048, 164),
    "sm_86": (82, 1536, 100),
    "sm_89": (76, 1536, 100),
    "sm_90": (132, 2048, 228),
    "sm_100": (148, 2048, 228),
    "sm_103": (148, 2048, 228),
    "sm_120": (84, 1536, 100),
    "sm_121": (48, 1536, 100),
}
"""The number of multiprocessors differs within a family. It steers how work is split, and never whether code runs."""
TARGETS = tuple(_TYPICAL)
_IDENTIFYING = re.compile(r"_|uuid|pci_")


@functools.cache
def describe_card(device: torch.device) -> Card:
    """One that this process has. What would identify the very board is left out, as tasks end up in reproducers."""
    properties = torch.cuda.get_device_properties(device)
    values = {name: getattr(properties, name) for name in dir(properties) if not _IDENTIFYING.match(name)}
    return {name: value for name, value in values.items() if isinstance(value, int | str)}


def typical_card(target: str) -> Card:
    """`target` is one of TARGETS."""
    multiprocessors, threads, shared_kib = _TYPICAL[target]
    major, minor = divmod(int(target.removeprefix("sm_")), 10)
    return {
        "name": target,
        "gcnArchName": target,
        "major": major,
        "minor": minor,
        "multi_processor_count": multiprocessors,
        "max_threads_per_multi_processor": threads,
        "max_threads_per_block": 1024,
        "regs_per_multiprocessor": 65536,
        "warp_size": 32,
        "shared_memory_per_block": 48 * _KIB,
        "shared_memory_per_block_optin": (shared_kib - (major >= 8)) * _KIB,
        "shared_memory_per_multiprocessor": shared_kib * _KIB,
        "L2_cache_size": 4 << 20,
        "total_memory": 16 << 30,
    }
