import compileall
import hashlib
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from locations import GENERATED

WHEELS = {
    "torch-tensorrt==2.14.0": "12756addfacb326d0ff99aa9f35c1534954d73afaea8492472d95b389101d707",
    "tensorrt-cu13-bindings==11.1.0.106": "14b6073352fddc66fc859956b86a8e601f9a35ce15e8d331026a7f7947e4e683",
    "tensorrt-rtx-cu13-bindings==1.6.1.120": "97f20844d7ae600ec169c4453be051cb1a7082d2c41c56ca40b8cedebf6956d1",
}
# The same files on every machine, as nothing native in them is loaded.
PLATFORM = ["--platform=manylinux_2_28_x86_64", "--python-version=3.11", "--only-binary=:all:"]


def unpacked(requirement):
    folder = GENERATED / requirement.replace("==", "-")
    if folder.is_dir():
        return folder
    GENERATED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=GENERATED) as scratch:
        download = [sys.executable, "-m", "pip", "download", "--no-deps", *PLATFORM, "--dest", scratch, requirement]
        subprocess.run(download, check=True)
        (wheel,) = Path(scratch).glob("*.whl")
        assert hashlib.sha256(wheel.read_bytes()).hexdigest() == WHEELS[requirement]
        with zipfile.ZipFile(wheel) as archive:
            # Without its libraries torch-tensorrt uses its Python runtime, and can be imported here.
            wanted = [name for name in archive.namelist() if not name.startswith("torch_tensorrt/lib/")]
            archive.extractall(Path(scratch, "unpacked"), wanted)
        Path(scratch, "unpacked").rename(folder)
    compileall.compile_dir(folder, quiet=2)  # Once ComfyUI is imported, no bytecode is written.
    return folder


@pytest.fixture(scope="session")
def compiler_wheel():
    """The folder that holds the real package torch_tensorrt."""
    return unpacked("torch-tensorrt==2.14.0")


@pytest.fixture(scope="session", params=["tensorrt-cu13-bindings==11.1.0.106", "tensorrt-rtx-cu13-bindings==1.6.1.120"])
def bindings(request):
    """The real library behind the module tensorrt, or tensorrt_rtx."""
    (library,) = unpacked(request.param).glob("*_bindings/tensorrt*.so")
    return library
