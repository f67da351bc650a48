import sys

import pytest
import torch

from comfyui_kiln.backends.inductor import toolchain
from inductor.programs import BACKEND, CPU

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the programs have Linux's names")

CUDA = torch.device("cuda", 0)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A machine with Triton and Python's headers, and only the programs that a test installs."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    for variable in ("CC", "CXX"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(toolchain, "_find_triton", lambda: tmp_path / "bin")
    monkeypatch.setattr(toolchain, "_find_python_header", lambda: tmp_path / "bin")
    (tmp_path / "bin").mkdir()

    def install(name, text=""):
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)

    return install


def lacking(device, recipe):
    return [missing.what for missing in BACKEND.probe(device, recipe)]


def test_the_cpu_needs_a_compiler_and_the_fix_suits_the_distribution(install):
    install("dnf")
    assert BACKEND.probe(CPU, "wrapper")[0].fix == "dnf install gcc-c++"
    install("sudo")
    (missing,) = BACKEND.probe(CPU, "wrapper")
    assert missing.fix == "sudo dnf install gcc-c++"
    install("g++")
    assert lacking(CPU, "wrapper") == lacking(CPU, "aoti") == []


def test_a_wrong_cxx_is_named(install, monkeypatch):
    install("g++")
    monkeypatch.setenv("CXX", "absent++")
    assert lacking(CPU, "wrapper") == ["the C++ compiler that CXX names (absent++)"]


def test_on_nvidia_the_wrapper_needs_only_triton(install, monkeypatch):
    monkeypatch.setattr(toolchain, "_find_python_header", lambda: None)
    assert lacking(CUDA, "wrapper") == []
    monkeypatch.setattr(toolchain, "_find_triton", lambda: None)
    assert lacking(CUDA, "wrapper") == ["Triton"]


def test_what_starts_tritons_driver_needs_a_c_compiler(install, monkeypatch):
    assert [missing.what for missing in BACKEND.probe_tuning()] == ["a C compiler (gcc) for effort=high"]
    assert lacking(CUDA, "aoti") == ["a C compiler (gcc)", "a C++ compiler (g++)", "the CUDA Toolkit (nvcc)"]
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert lacking(CUDA, "wrapper") == ["a C compiler (gcc)"]
    install("gcc")
    assert lacking(CUDA, "wrapper") == BACKEND.probe_tuning() == []


def test_installing_or_updating_the_compiler_changes_the_toolchain_but_not_the_key(install):
    key, seen = BACKEND.key_parts(CPU), {BACKEND.toolchain(CPU)}
    for version in ("12", "13.1"):
        install("g++", version)
        seen.add(BACKEND.toolchain(CPU))
    assert len(seen) == 3
    assert BACKEND.key_parts(CPU) == key
