import ctypes
import subprocess
import sys

import iree.runtime as runtime
import pytest
import torch

from comfyui_kiln.backends.iree.devices import open_device


@pytest.mark.skipif(sys.platform != "linux" or bool(torch.version.hip), reason="loads an empty stand-in for ROCm")
def test_iree_opens_the_hip_library_that_is_loaded_whatever_its_version(tmp_path):
    library = tmp_path / "a folder" / "libamdhip64.so.7"
    library.parent.mkdir()
    subprocess.run(["g++", "-shared", "-x", "c", "/dev/null", "-o", library], check=True)
    ctypes.CDLL(str(library))
    with pytest.raises(Exception, match="not available"):
        runtime.get_driver("hip")
    with pytest.raises(Exception, match=r"symbol 'hip\w+' not found"):
        open_device("hip", torch.device("cuda", 0))
