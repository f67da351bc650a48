"""Real deaths of a process that records them."""

import subprocess
import sys

import pytest

from comfyui_kiln.runtime.artifacts.quarantine import fatal_artifacts
from locations import PACK_ROOT

PROGRAM = """
import ctypes, faulthandler, os, pathlib, sys, time
from support.pack import import_pack
import_pack()
from comfyui_kiln.runtime.artifacts.quarantine import CrashRecorder, label, marked

def crash(_):
    faulthandler._sigsegv()

def crash_in_a_native_thread(_):
    ctypes.CDLL(None).pthread_create(ctypes.byref(ctypes.c_void_p()), None, ctypes.c_void_p(8), None)
    time.sleep(60)

def artifact(name, function):
    return marked(function, label(name, "inductor", "Größe 2"))

folder = pathlib.Path(sys.argv[1])
recorder = CrashRecorder(folder)
for path in filter(pathlib.Path.is_file, folder.glob("*/*")):
    os.truncate(path, 0)
with recorder.recording():
    assert artifact("harmless", abs)(-1) == 1
    {}
"""


@pytest.mark.parametrize(
    ("death", "blamed"),
    [
        ("artifact('deadly', crash)(0)", ["deadly"]),
        pytest.param(
            "artifact('deadly', crash_in_a_native_thread)(0)",
            ["deadly"],
            marks=pytest.mark.skipif(sys.platform == "win32", reason="starts a POSIX thread"),
        ),
        ("crash(0)", []),
        ("artifact('killed', os._exit)(9)", []),
    ],
)
def test_only_a_fault_inside_an_artifact_counts_even_after_the_files_were_cut(tmp_path, death, blamed):
    paths = [str(PACK_ROOT / name) for name in ("tests", "scripts")]
    program = f"import sys; sys.path[:0] = {paths!r}" + PROGRAM.format(death)
    ended = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True)
    assert ended.returncode and b"Traceback" not in ended.stderr
    found = [(entry_id, failure.backend, failure.region) for entry_id, failure, _ in fatal_artifacts(tmp_path)]
    assert found == [(name, "inductor", "Größe 2") for name in blamed]
    assert fatal_artifacts(tmp_path) == []
