"""Takes a script from a bare Python to one that can run ComfyUI and the tests. Standard library only.

KILN_PYTHON names an interpreter to use as it is. COMFYUI_PATH names a ComfyUI to use in place of the pinned one.
"""

import os
import re
import shutil
import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path

from locations import BYTECODE, PACK_ROOT, PINNED_COMFYUI, VENV, comfyui_path, venv_for_torch
from pinned_comfyui import fetch_comfyui

TORCH = ["torch==2.14.1", "torchvision==0.29.1"]
# No torchaudio release declares this torch, and ComfyUI only needs the import to succeed.
TORCHAUDIO = "torchaudio==2.11.1"
# Before this torch, torchaudio imports only beside the torch of its own number.
TORCHAUDIO_FITS_FROM = (2, 11)
NEWEST = "newest"
TEST_TOOLS = ["pytest==9.2.0", "pytest-xdist==3.9.0", "hypothesis==6.178.0", "gguf==0.19.0"]
OTHER_TOOLS = ["ruff==0.17.8", "mypy==2.5.0", "types-psutil", "import-linter==2.18", "playwright==1.66.1"]
MOCK_CARD = ["ml_dtypes", "scipy"]
COMPILERS = ["iree-base-compiler==3.14.0", "iree-base-runtime==3.14.0"]
# It serves one release of torch, so only the pinned one gets it.
TENSORRT = ["torch-tensorrt-rtx==2.14.0; sys_platform != 'darwin'", "tensorrt-rtx==1.6.1.120; sys_platform != 'darwin'"]
# ComfyUI 0.3.75 imports it without listing it.
UNDECLARED = ["requests"]
INSTALLED_SEPARATELY = {"torch", "torchvision", "torchaudio"}
BROWSER_ONLY = {"comfyui-workflow-templates", "comfyui-embedded-docs"}

READY_MARKER = "KILN_ENVIRONMENT_READY"


def enter_environment(extras: Sequence[str] = (), torch: str | None = None) -> None:
    """Set up what is missing and run the calling script again there. Returns only in that second run.

    `extras` are packages that only this script needs. They are installed without their dependencies.
    `torch` is a release such as 2.8 or 2.8.0, or `newest`. It gets its own environment, even with KILN_PYTHON set.
    """
    if os.environ.pop(READY_MARKER, None):
        return
    try:
        python = _prepare(extras, torch)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"Set-up failed: {error}") from error
    # Compiling only what is imported saves minutes of a set-up. The bytecode must not land in anyone's install.
    variables = {**os.environ, READY_MARKER: "1", "PYTHONPYCACHEPREFIX": str(BYTECODE)}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    with subprocess.Popen([python, *sys.argv], env=variables) as script:
        while True:
            try:
                raise SystemExit(script.wait())
            except KeyboardInterrupt:
                # The script got the same Ctrl+C, and needs time to stop its servers.
                continue


def _prepare(extras: Sequence[str], torch: str | None) -> str:
    named = None if torch else os.environ.get("KILN_PYTHON")
    python = _find_interpreter(named) if named else create_venv(venv_for_torch(torch) if torch else VENV)
    comfyui = ensure_comfyui(python)
    if named:
        return python
    packages = [*OTHER_TOOLS, *project_packages(comfyui)]
    if torch:
        _install_with_torch(python, torch, packages)
    else:
        _install_pinned(python, [*TORCH, *TENSORRT, *packages])
    if extras:
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", *extras], check=True)
    return python


def ensure_comfyui(python: str) -> Path:
    if not os.environ.get("COMFYUI_PATH") and not PINNED_COMFYUI.exists():
        fetch_comfyui(python, PINNED_COMFYUI)
    return comfyui_path()


def project_packages(comfyui: Path) -> list[str]:
    """What Kiln, ComfyUI and pytest need beside torch."""
    return [*TEST_TOOLS, *MOCK_CARD, *COMPILERS, *UNDECLARED, *_requirements(PACK_ROOT), *_requirements(comfyui)]


def _find_interpreter(name: str) -> str:
    found = shutil.which(os.path.expanduser(name))
    if found is None:
        raise FileNotFoundError(f"KILN_PYTHON is {name}, which is not a program.")
    # Not resolved: following the link would leave its virtual environment.
    return os.path.abspath(found)


def create_venv(folder: Path) -> str:
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    # pip arrives last, so its absence also reveals an interrupted attempt.
    if shutil.which("pip", path=programs) is None:
        print(f"Creating {folder}", flush=True)
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    return str(programs / ("python.exe" if os.name == "nt" else "python"))


def _install_pinned(python: str, packages: Sequence[str]) -> None:
    wanted = "\n".join([*packages, TORCHAUDIO])
    record = VENV / "installed.txt"
    if record.is_file() and record.read_text(encoding="utf-8") == wanted:
        return
    record.unlink(missing_ok=True)
    subprocess.run([python, "-m", "pip", "install", "--no-compile", *packages], check=True)
    subprocess.run([python, "-m", "pip", "install", "--no-deps", TORCHAUDIO], check=True)
    record.write_text(wanted, encoding="utf-8")


def _install_with_torch(python: str, version: str, packages: Sequence[str]) -> None:
    """uv finds the torchvision that fits a torch without downloading each candidate, and is quick to change nothing."""
    subprocess.run([python, "-m", "pip", "install", "--quiet", "uv"], check=True)
    install = [python, "-m", "uv", "pip", "install", "--python", python]
    if version == NEWEST:
        # Alone, so that no other package can hold it back unnoticed.
        subprocess.run([*install, "--upgrade-package", "torch", "torch"], check=True)
        ask = "import importlib.metadata as installed; print(installed.version('torch').partition('+')[0])"
        version = subprocess.check_output([python, "-c", ask], text=True).strip()
    subprocess.run([*install, f"torch=={version}.*", "torchvision", *packages], check=True)
    major, minor = map(int, version.split(".")[:2])
    torchaudio = TORCHAUDIO if (major, minor) >= TORCHAUDIO_FITS_FROM else f"torchaudio=={version}.*"
    subprocess.run([*install, "--no-deps", torchaudio], check=True)


def _requirements(project: Path) -> list[str]:
    lines = (project / "requirements.txt").read_text(encoding="utf-8").splitlines()
    requirements = filter(None, (line.partition("#")[0].strip() for line in lines))
    skipped = INSTALLED_SEPARATELY | BROWSER_ONLY
    return [requirement for requirement in requirements if _package_name(requirement) not in skipped]


def _package_name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement, maxsplit=1)[0].lower().replace("_", "-")
