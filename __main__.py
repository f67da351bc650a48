"""The command line and the worker, for a clone too: `python custom_nodes/<folder> doctor`."""

import importlib
import importlib.util
import sys
from pathlib import Path


def _import_pack() -> None:
    root = Path(__file__).resolve().parent
    # Python put the pack's folder on the path, where its `nodes` would hide ComfyUI's.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != root]
    if "comfyui_kiln" not in sys.modules:
        spec = importlib.util.spec_from_file_location("comfyui_kiln", root / "__init__.py")
        if spec is None or spec.loader is None:
            raise SystemExit(f"Kiln's files are missing from {root}")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


if __name__ == "__main__":
    _import_pack()
    if sys.argv[1:2] == ["--worker"]:
        importlib.import_module("comfyui_kiln.worker").serve(Path(sys.argv[2]))
    else:
        sys.exit(importlib.import_module("comfyui_kiln.cli").main())
