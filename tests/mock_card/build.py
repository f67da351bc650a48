"""Builds the mock's two libraries on first use, for the torch that this Python has."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from locations import GENERATED

from .stubs import stubs_source

SOURCES = Path(__file__).parent
BUILDS = GENERATED / "mock-card"
DRIVER = "libcuda.so.1"


@functools.cache
def missing_requirement() -> str | None:
    """Says what this machine lacks to run the mock, if anything."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "the mock card needs Linux on x86-64"
    if not shutil.which("g++"):
        return "the mock card needs g++"
    if not importlib.util.find_spec("triton") or not all(folder.is_dir() for folder in _cuda_headers()):
        return "the mock card needs a torch for CUDA 13, with its Triton"
    return None


def driver_library() -> Path:
    """The driver, the runtime, cuBLAS and cuDNN in one library."""
    return _built(DRIVER, [*SOURCES.glob("driver/*"), SOURCES / "stubs.py"], _build_driver)


def values_library() -> Path:
    """The part that links torch."""
    return _built("values.so", [*SOURCES.glob("values/*"), SOURCES / "driver" / "exports.h"], _build_values)


def _built(name: str, sources: list[Path], build: Callable[[Path], None]) -> Path:
    if reason := missing_requirement():
        raise RuntimeError(f"Cannot build: {reason}.")
    import fcntl  # Windows has none, and imports this module to skip its tests.

    digest = hashlib.sha256(importlib.metadata.version("triton").encode())
    for source in sorted([*sources, Path(__file__)]):
        digest.update(source.read_bytes())
    folder = BUILDS / f"torch-{importlib.metadata.version('torch')}-{digest.hexdigest()[:16]}"
    library = folder / name
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    build(Path(scratch, name))
                    Path(scratch, name).rename(library)
    return library


def _build_driver(library: Path) -> None:
    code, stubs = library.with_name("driver.o"), library.with_name("stubs.c")
    # comfy-aimdo overwrites the first bytes of some functions, and the entries leave it room.
    hookable = ["-fcf-protection=none", "-fpatchable-function-entry=8"]
    quick = ["-O2", "-fvisibility=hidden", "-ftls-model=initial-exec"]
    _compile("driver", "-c", "-o", code, "-Wall", *hookable, *quick)
    stubs.write_text(stubs_source(_package("torch"), _package("triton"), code), encoding="utf-8")
    # torch's libraries have an RPATH, so only a preloaded library of the driver's own name can take its place.
    _run("g++", "-shared", "-fPIC", f"-Wl,-soname,{DRIVER}", "-o", library, code, "-x", "c", stubs, "-ldl")


def _build_values(library: Path) -> None:
    torch = _package("torch")
    linked = [f"-L{torch / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
    _compile("values", "-shared", "-o", library, "-O1", "-isystem", torch / "include", *linked)


def _compile(folder: str, *flags: str | Path) -> None:
    """Compiles the folder as one unit, since most of the time goes to reading CUDA's and torch's headers."""
    unit = "".join(f'#include "{source}"\n' for source in sorted(SOURCES.glob(f"{folder}/*.cpp")))
    headers = [f"-isystem{headers}" for headers in _cuda_headers()]
    _run("g++", "-std=c++20", "-fPIC", *headers, "-x", "c++", "-", *flags, source=unit)


def _run(*command: str | Path, source: str = "") -> None:
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The mock card did not build:\n{done.stderr}")


def _cuda_headers() -> list[Path]:
    nvidia = _package("torch").parent / "nvidia"
    # Only Triton's wheel has the `crt` folder that the runtime's headers include.
    return [nvidia / "cu13/include", nvidia / "cudnn/include", _package("triton") / "backends/nvidia/include"]


def _package(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(name)
    return Path(spec.origin).parent
