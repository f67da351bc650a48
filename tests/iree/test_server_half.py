import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from comfyui_kiln import backends
from comfyui_kiln.backends.iree import backend as server_half
from comfyui_kiln.backends.iree.targets import find_target

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
IREE = backends.backend("iree")
TARGETS = [None, "sm_86", "sm_90", "gfx942", "gfx90a", "gfx1100", "vulkan", "vulkan:rdna3"]


@pytest.mark.parametrize(("hip", "name"), [(None, "sm_86"), ("6.4", "gfx942")])
def test_a_cross_build_has_the_key_and_the_ladder_of_the_card(monkeypatch, hip, name):
    card = SimpleNamespace(major=8, minor=6, gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert IREE.key_parts(GPU) == IREE.key_parts(CPU, name)
    assert IREE.recipes(GPU) == IREE.recipes(CPU, name)


def test_each_target_has_its_own_key():
    assert len({str(IREE.key_parts(CPU, target)) for target in TARGETS}) == len(TARGETS)


@pytest.mark.parametrize("target", TARGETS)
def test_each_ladder_ends_with_static_sizes_and_no_flags(target):
    ladder = IREE.recipes(CPU, target)
    assert ladder[0].dynamic == (not str(target).startswith("sm_"))
    assert (ladder[-1].flags, ladder[-1].dynamic) == ((), False)
    assert not any(recipe.calls_back for recipe in ladder)


@pytest.mark.parametrize("name", ["", "metal", "sm_35", "sm_86 --flag", "gfx", "vulkan:", "vulkan:voodoo"])
def test_an_unknown_target_is_refused_with_the_valid_forms(name):
    with pytest.raises(backends.UnsupportedError, match=r"sm_86.*gfx942.*vulkan:FAMILY"):
        IREE.recipes(CPU, name)


def test_other_devices_are_refused():
    with pytest.raises(backends.UnsupportedError, match="mps"):
        IREE.recipes(torch.device("mps"))


def test_a_card_that_iree_does_not_know_gets_ptx_for_an_earlier_one():
    assert "--iree-cuda-target=sm_89" in find_target(CPU, "sm_90").compiler_flags()


@pytest.mark.parametrize(
    ("compiler", "runtime", "complaint"),
    [
        (None, None, "iree-base-compiler and iree-base-runtime"),
        ("3.14.0", None, "(iree-base-runtime)"),
        ("3.9.0", "3.9.0", "3.14 or newer"),
        ("3.15.0rc20270101", "3.14.0", "from one release"),
    ],
)
def test_probe_gives_the_pip_command_for_this_interpreter(monkeypatch, compiler, runtime, complaint):
    versions = {"iree-base-compiler": compiler, "iree-base-runtime": runtime}
    monkeypatch.setattr(server_half, "_versions", lambda: {name: found for name, found in versions.items() if found})
    (missing,) = IREE.probe(CPU, "kernels")
    assert complaint in missing.what
    assert sys.executable in missing.fix and "pip install" in missing.fix


def test_the_server_imports_only_the_runtime_and_only_to_load(attempt):
    handle = attempt.build(lambda x: (x + 1,), [torch.ones(4)])
    script = f"""
import pathlib, sys, torch
from support.pack import import_pack
import_pack()
from comfyui_kiln import backends
iree, cpu = backends.backend("iree"), torch.device("cpu")
iree.recipes(cpu), iree.probe(cpu, "plain"), iree.key_parts(cpu), iree.workspace_bytes(cpu), iree.release_memory()
print("iree" in sys.modules)
program = iree.load(pathlib.Path({str(attempt.folder)!r}), {handle!r}, cpu)
print(program([torch.ones(4)])[0].sum().item(), "iree.compiler" in sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (run.returncode, run.stdout.split(), run.stderr) == (0, ["False", "8.0", "False"], "")
