"""Runs the tests on Windows' Python under Wine. All that it sets up stays in one folder. Standard library only."""

import os
import platform
import subprocess
import sys
from collections.abc import Sequence

from bootstrap import create_venv, ensure_comfyui, project_packages
from locations import PACK_ROOT, WINE

from .python import install_packages, install_python
from .wine import find_wine

# The others need a C++ compiler, a browser or a CUDA build of torch, and Wine has none of them.
FOLDERS = ("watchdog", "store", "cli", "windows")
# Wine's own copies lack functions that torch calls, so those that come with Python go first.
_RUNTIME_LIBRARIES = "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b"
# Otherwise a new prefix offers to install .NET and a browser engine.
_NO_ADD_ONS = "mscoree,mshtml,winemenubuilder.exe="


def run_pytest(arguments: Sequence[str]) -> bool:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise SystemExit("--windows needs Linux on x86-64. On Windows itself, leave it out.")
    try:
        wine = find_wine(WINE / "debian")
        host_python = create_venv(WINE / "tools")
        comfyui = ensure_comfyui(host_python)
        # Users' folders have such names.
        python = install_python(WINE / "Python für Kiln")
        install_packages(host_python, python, project_packages(comfyui))
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"Set-up failed: {error}") from error
    environment = {
        "WINEDEBUG": "-all",
        **{name: value for name, value in os.environ.items() if name not in ("DISPLAY", "WAYLAND_DISPLAY")},
        "WINEPREFIX": str(WINE / "prefix"),
        "WINEDLLOVERRIDES": f"{_RUNTIME_LIBRARIES};{_NO_ADD_ONS}",
        "WINEPATH": _seen_from_windows(python.parent / "Library" / "bin"),
        # Wine reads file names in the locale's encoding.
        "LC_ALL": "C.UTF-8",
        # Intel's OpenMP asks for processor groups in a way that Wine does not answer.
        "KMP_AFFINITY": "disabled",
        "COMFYUI_PATH": _seen_from_windows(comfyui),
    }
    test_paths = " ".join(f"tests/{folder}" for folder in FOLDERS)
    command = [str(python), "-m", "pytest", "-o", f"testpaths={test_paths}", *arguments]
    with wine.running(WINE / "prefix", environment):
        return wine.run(command, environment, PACK_ROOT) == 0


def _seen_from_windows(path: os.PathLike[str]) -> str:
    return "Z:" + os.fspath(path).replace("/", "\\")
