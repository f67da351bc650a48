"""What the doctor says of machines that this one is not. Only what torch and the system report is made up."""

import importlib.metadata
import platform
import subprocess
import sys
import sysconfig
import types

import pytest
import torch

from comfyui_kiln.backends import UnsupportedError
from comfyui_kiln.backends.inductor import toolchain, triton_release
from comfyui_kiln.backends.inductor.backend import BACKEND
from comfyui_kiln.runtime.diagnostics.doctor import examine, to_install
from comfyui_kiln.runtime.settings import Settings

CUDA = torch.device("cuda", 0)
PYTHON = f"python{sys.version_info.major}{sys.version_info.minor}"


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


@pytest.fixture
def portable(tmp_path, monkeypatch):
    """The folder of a portable build's Python, on Windows, with Triton 3.5."""
    home = tmp_path / "ComfyUI (1)" / "python_embeded"
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(torch.version, "hip", None)
    for name in ("exec_prefix", "base_exec_prefix", "base_prefix"):
        monkeypatch.setattr(sys, name, str(home))
    monkeypatch.setattr(sysconfig, "get_path", lambda _: home / "include")
    monkeypatch.setattr(toolchain, "_find_triton", lambda: home / "triton" / "__init__.py")
    monkeypatch.setattr(importlib.metadata, "requires", lambda _: [])
    monkeypatch.setattr(
        importlib.metadata, "distributions", lambda name: [types.SimpleNamespace(version="3.5.1.post24")]
    )
    for variable in ("LOCALAPPDATA", "PROGRAMFILES"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    for variable in ("CC", "VCINSTALLDIR"):
        monkeypatch.delenv(variable, raising=False)
    return home


@pytest.mark.parametrize(("release", "bound"), [("2.8.0", "< 3.5"), ("2.11.0+cu130", "< 3.7"), ("2.16.0", "< 3.10")])
def test_triton_for_windows_is_held_to_torchs_release(portable, monkeypatch, release, bound):
    monkeypatch.setattr(torch, "__version__", release)
    (mismatch,) = BACKEND.advice(CUDA)
    assert "found 3.5.1.post24" in mismatch.what and f"triton-windows {bound}" in mismatch.fix
    monkeypatch.setattr(toolchain, "_find_triton", lambda: None)
    assert BACKEND.probe(CUDA, "wrapper")[0].fix == mismatch.fix


@pytest.mark.parametrize("release", ["2.9.1", "3.7.0"], ids=["matching", "unknown"])
def test_a_triton_that_may_be_right_is_left_alone(portable, monkeypatch, release):
    monkeypatch.setattr(torch, "__version__", release)
    assert BACKEND.advice(CUDA) == []


def test_the_table_agrees_with_what_this_torch_requires():
    required = triton_release._minor(triton_release._required_by_torch())
    known = triton_release._BY_TORCH.get(triton_release._minor(torch.__version__))
    if not (required and known):
        pytest.skip("this torch names no Triton, or is newer than the table")
    assert known == required


def test_only_for_tuning_is_the_portable_build_told_to_get_pythons_headers_and_library(portable, tmp_path, monkeypatch):
    assert BACKEND.probe(CUDA, "wrapper") == []
    headers, library = BACKEND.probe_tuning()
    assert "Python.h" in headers.what and f"libs/{PYTHON}.lib" in library.what
    install, *copies = headers.fix.splitlines()
    assert install.startswith("winget install") and library.fix == headers.fix
    assert all(str(portable / name) in line for name, line in zip(("include", "libs"), copies, strict=True))

    for name in ("include/Python.h", f"libs/{PYTHON}.lib"):
        touch(tmp_path / "PROGRAMFILES" / PYTHON.capitalize() / name)
    copy_headers, copy_library = BACKEND.probe_tuning()[0].fix.splitlines()
    subprocess.run(copy_headers, shell=True, check=True)
    touch(portable / "triton" / "runtime" / "tcc" / "lib" / f"{PYTHON}.def")
    assert BACKEND.probe_tuning() == []
    monkeypatch.setenv("CC", "cl")
    assert [lack.what for lack in BACKEND.probe_tuning()] == [library.what]
    subprocess.run(copy_library, shell=True, check=True)
    assert BACKEND.probe_tuning() == []


def test_without_triton_the_panel_and_the_doctor_give_one_command(portable, tmp_path, monkeypatch):
    assert to_install(Settings(), CUDA) == []
    monkeypatch.setattr(toolchain, "_find_triton", lambda: None)
    (missing,) = to_install(Settings(), CUDA)
    (command,) = missing.fix.splitlines()
    assert "pip install" in command and "triton-windows" in command
    assert examine(Settings(), tmp_path, CUDA, "inductor").fixes == (f"Triton:\n{command}",)
    assert to_install(Settings(mode="cache-only"), CUDA) == []


def test_a_card_that_triton_does_not_serve_is_named(monkeypatch):
    gpu = types.SimpleNamespace(name="GTX 1660", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.version, "hip", None)
    assert BACKEND.recipes(CUDA)
    gpu.name, gpu.major = "GTX 1080", 6
    with pytest.raises(UnsupportedError, match="not a GTX 1080"):
        BACKEND.recipes(CUDA)


def test_rocm_without_a_static_launcher_has_only_aoti(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch._C, "_StaticCudaLauncher", object, raising=False)
    assert [recipe.name for recipe in BACKEND.recipes(CUDA)] == ["wrapper", "aoti"]
    monkeypatch.delattr(torch._C, "_StaticCudaLauncher")
    assert [recipe.name for recipe in BACKEND.recipes(CUDA)] == ["aoti"]
