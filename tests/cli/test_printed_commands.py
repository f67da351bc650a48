"""Printed commands, pasted into each shell that this machine has."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from comfyui_kiln.runtime import advice
from comfyui_kiln.runtime.failure import Failure
from comfyui_kiln.system import commands

SHELLS = ["cmd", "powershell", "pwsh"] if sys.platform == "win32" else ["sh"]
ECHO = "import json, sys; print(json.dumps(sys.argv[1:]))"


def paste(shell, line, folder):
    # Wine's PowerShell is a stub that does nothing.
    if not shutil.which(shell) or (shell == "powershell" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")):
        pytest.skip(f"there is no {shell}")
    command = line if shell in ("sh", "cmd") else [shell, "-NoProfile", "-Command", "-"]
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("KILN_", "COMFYUI_"))}
    typed = f"{line}\n".encode() if "-Command" in command else b""
    ended = subprocess.run(command, shell=command is line, input=typed, cwd=folder, env=plain, capture_output=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.decode(errors="replace")


@pytest.mark.parametrize("shell", SHELLS)
def test_every_word_arrives_as_it_was(tmp_path, shell):
    (script := tmp_path / "ComfyUI (1) & it's.py").write_text(ECHO)
    words = ["iree-base-compiler >= 3.14", "torch-tensorrt==2.14.*", "torch==2.14.1+cu130", "--no-build-isolation"]
    assert json.loads(paste(shell, commands.python_command(script, *words), tmp_path)) == words


@pytest.mark.parametrize("shell", SHELLS)
def test_the_retry_in_a_failures_advice_reaches_the_servers_cache(tmp_path, monkeypatch, shell):
    monkeypatch.setattr(advice, "_arguments", {})
    advice.point_commands_at(tmp_path, cache := tmp_path / "the cache")
    (line,) = re.findall("`(.*)`", Failure("crash", "iree", "Block", "compile", "it died").remedy)
    assert "Forgot 0 failures" in paste(shell, line, tmp_path)
    assert list(cache.glob("v1/notes/*/*.json"))


@pytest.mark.parametrize(
    ("words", "line"),
    [
        ([r"C:\AI\python.exe", "-m", "pip", "a < 2"], r'C:\AI\python.exe -m pip "a < 2"'),
        ([r"C:\AI (1)\python.exe", r"C:\AI (1)\kiln"], r'cmd /c call "C:\AI (1)\python.exe" "C:\AI (1)\kiln"'),
        ([r"C:\R&D\python.exe", "-V"], r"& 'C:\R&D\python.exe' '-V' # in PowerShell"),
        (["python", "Jo's $HOME"], "& 'python' 'Jo''s $HOME' # in PowerShell"),
    ],
)
def test_the_forms_for_windows(words, line):
    assert commands._for_windows(words) == line


def test_no_message_names_a_command_that_is_not_made_runnable():
    root = Path(advice.__file__).parents[1]
    sources = [
        path for folder in ("runtime", "cli", "store", "backends", "nodes") for path in root.glob(f"{folder}/**/*.py")
    ]
    lines = [line for path in sources for line in path.read_text("utf-8").splitlines() if '"""' not in line]
    named = [line for line in lines if re.search(r'".*`kiln \w', line)]
    assert named and [line for line in named if re.search(r"`kiln \w", advice.runnable(line))] == []
