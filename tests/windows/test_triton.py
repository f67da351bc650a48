"""The portable build with `triton-windows`, and with no headers, import library or compiler of its own."""

import importlib.util
import json
import os
import subprocess
from pathlib import Path

import pytest

from locations import comfyui_path
from support.cubins import architecture_of
from support.systems import windows_only
from windows.portable import Portable

pytestmark = windows_only


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="triton-windows is not installed")
def test_a_block_builds_for_an_nvidia_card(tmp_path):
    portable = Portable(tmp_path, comfyui_path())
    (artifact := portable.folder / "artifact").mkdir()
    caches = {"TRITON_CACHE_DIR": str(portable.temp / "t"), "TORCHINDUCTOR_CACHE_DIR": str(portable.temp / "i")}
    command = [*portable.python, Path(__file__).with_name("build_for_a_card.py"), comfyui_path(), artifact]
    environment = {**os.environ, **caches, "CC": "no-such-compiler"}
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    assert ran.returncode == 0, ran.stderr
    found = json.loads(ran.stdout.splitlines()[-1])
    assert (found["has_headers"], found["missing"]) == (False, [])
    cubins = [(artifact / binary["file"]).read_bytes() for binary in found["handle"]["binaries"]]
    assert len(cubins) > 5
    assert all(architecture_of(cubin) == "sm_89" for cubin in cubins)
    assert not list(portable.temp.rglob("*.pyd")), "Triton's driver was not built"
