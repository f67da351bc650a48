"""Where the checkout, ComfyUI and the scripts' generated files are."""

import os
from pathlib import Path

PACK_ROOT = Path(__file__).resolve().parents[1]
VENV = PACK_ROOT / ".venv"
GENERATED = PACK_ROOT / ".cache"
BYTECODE = GENERATED / "bytecode"
PINNED_COMFYUI = GENERATED / "comfyui-0.3.75"
WINE = GENERATED / "wine"


def venv_for_torch(version: str) -> Path:
    return GENERATED / f"venv-torch-{version}"


def comfyui_path() -> Path:
    """The install that COMFYUI_PATH names, or else the pinned copy."""
    named = os.environ.get("COMFYUI_PATH")
    folder = Path(named).expanduser().resolve() if named else PINNED_COMFYUI
    if not (folder / "main.py").is_file():
        remedy = "Point COMFYUI_PATH at the folder with main.py." if named else "Run `python scripts/test.py` once."
        raise FileNotFoundError(f"There is no ComfyUI in {folder}. {remedy}")
    return folder
