"""Windows' Python from conda-forge, with the Windows wheels of what the tests need."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from bootstrap import TORCH, TORCHAUDIO

# That of ComfyUI's portable build.
VERSION = "3.13"
# The release that goes with the pinned torch.
TRITON = "triton-windows==3.8.*"


def install_python(folder: Path) -> Path:
    ready = folder / "ready"
    if not ready.exists():
        if shutil.which("micromamba") is None:
            raise FileNotFoundError("micromamba is not on PATH. It fetches Windows' Python from conda-forge.")
        print(f"Creating {folder}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        # micromamba refuses a prefix with a space.
        plain = folder.with_name("python")
        shutil.rmtree(plain, ignore_errors=True)
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(plain), "--platform", "win-64"]
        create += ["--root-prefix", str(folder.with_name("conda")), "--override-channels", "--channel", "conda-forge"]
        subprocess.run([*create, f"python={VERSION}"], env={**os.environ, "CONDA_OVERRIDE_WIN": "10"}, check=True)
        plain.rename(folder)
        ready.touch()
    return folder / "python.exe"


def install_packages(host_python: str, python: Path, packages: Sequence[str]) -> None:
    wanted = "\n".join([*TORCH, TRITON, *packages, TORCHAUDIO])
    record = python.with_name("installed.txt")
    if record.is_file() and record.read_text(encoding="utf-8") == wanted:
        return
    record.unlink(missing_ok=True)
    subprocess.run([host_python, "-m", "pip", "install", "--quiet", "uv"], check=True)
    install = [host_python, "-m", "uv", "pip", "install", "--python", host_python, "--python-platform", "windows"]
    install += ["--python-version", VERSION, "--target", str(python.parent / "Lib" / "site-packages")]
    subprocess.run([*install, *TORCH, TRITON, *packages], check=True)
    subprocess.run([*install, "--no-deps", TORCHAUDIO], check=True)
    record.write_text(wanted, encoding="utf-8")
