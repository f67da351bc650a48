"""Runs the command line as the user of a clone does."""

import os
import subprocess
import sys

from locations import GENERATED, PACK_ROOT, comfyui_path


def kiln_command(*arguments, env=None, python=(sys.executable,)):
    variables = {
        **{name: value for name, value in os.environ.items() if not name.startswith("KILN_")},
        "KILN_INTERMEDIATES": os.environ.get("KILN_INTERMEDIATES", ""),
        "COMFYUI_PATH": comfyui_path(),
        "PYTHONPYCACHEPREFIX": GENERATED / "bytecode",
        **(env or {}),
    }
    return subprocess.run(
        [*python, PACK_ROOT, *map(str, arguments)],
        env={name: str(value) for name, value in variables.items()},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=900,
    )
