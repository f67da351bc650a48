"""Reaches Kiln's own modules from within the server."""

import importlib
import sys
from types import ModuleType


def kiln_module(path: str) -> ModuleType:
    # ComfyUI names a pack's module after its path.
    pack = next(name for name in list(sys.modules) if name.endswith("comfyui-kiln"))
    return importlib.import_module(f"{pack}.{path}")
