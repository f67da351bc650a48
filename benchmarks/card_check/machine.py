"""What the check runs on. It asks in processes of their own, so that the scheduler holds no VRAM."""

import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass

import psutil

from locations import PACK_ROOT, comfyui_path

from .schedule import Room

_TIMEOUT_S = 90
_ASK_TORCH = """
import json, torch
card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
print(json.dumps([torch.__version__, card, *(torch.cuda.mem_get_info() if card else (0, 0))]))
"""


@dataclass(frozen=True)
class Machine:
    has_card: bool
    room: Room
    description: str


def this_machine() -> Machine:
    answer = subprocess.check_output([sys.executable, "-c", _ASK_TORCH], text=True, timeout=_TIMEOUT_S)
    torch, card, free_bytes, total_bytes = json.loads(answer.splitlines()[-1])
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    memory = psutil.virtual_memory()
    comfyui = re.findall(r'__version__ = "(.*)"', (comfyui_path() / "comfyui_version.py").read_text(encoding="utf-8"))
    kiln = re.findall(r'__version__ = "(.*)"', (PACK_ROOT / "__init__.py").read_text(encoding="utf-8"))
    facts = [
        f"{card} with {total_bytes / 2**30:.0f} GB" if card else "No card",
        f"{cores} cores, {memory.total / 2**30:.0f} GB of RAM, {platform.system()}",
        f"Python {platform.python_version()}, torch {torch}, ComfyUI {comfyui[0]}, Kiln {kiln[0]}",
    ]
    return Machine(card is not None, Room(cores, memory.available / 2**30, free_bytes / 2**30), "; ".join(facts))


def collect_tests(target: str) -> list[str]:
    """The ids of the tests in `target`, or none without pytest. If they cannot be listed, `target` stays one test."""
    if importlib.util.find_spec("pytest") is None:
        return []
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "-p", "no:cacheprovider", target]
    try:
        listing = subprocess.check_output(command, cwd=PACK_ROOT, text=True, timeout=_TIMEOUT_S)
    except subprocess.SubprocessError:
        return [target]
    return [line for line in listing.splitlines() if line.startswith(target)]
