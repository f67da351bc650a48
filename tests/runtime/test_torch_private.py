"""A torch that lacks one of the private names that Kiln needs."""

import subprocess
import sys
from pathlib import Path

import pytest

from locations import PACK_ROOT

WITHOUT_A_NAME = """
from support.comfy import import_comfyui
from support.pack import import_pack

import_pack()
import_comfyui()
import comfy.ldm.modules.attention
import torch.overrides

del torch.overrides._get_current_function_mode_stack
from comfyui_kiln.runtime import engine, host

print(host.not_understood())
"""


@pytest.mark.torch_internals
def test_this_torch_has_them_all():
    from comfyui_kiln.runtime import host

    assert host.not_understood() is None


def test_the_runtime_still_imports_and_names_what_is_missing(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PACK_ROOT / "scripts"))
    command = [sys.executable, "-c", WITHOUT_A_NAME]
    said = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True).stdout
    assert "has no torch.overrides._get_current_function_mode_stack; update Kiln" in said
