"""Makes the checkout importable as `comfyui_kiln`, whatever its folder is called."""

import importlib.util
import sys
from pathlib import Path

PACK_NAME = "comfyui_kiln"
PACK_ROOT = Path(__file__).resolve().parents[2]


def import_pack():
    """Import the pack by location, as ComfyUI does, and keep its root off `sys.path`."""
    # `python -m pytest` adds the working directory, where `nodes` would hide ComfyUI's module.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != PACK_ROOT]
    if PACK_NAME not in sys.modules:
        spec = importlib.util.spec_from_file_location(PACK_NAME, PACK_ROOT / "__init__.py")
        sys.modules[PACK_NAME] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[PACK_NAME])
    return sys.modules[PACK_NAME]
