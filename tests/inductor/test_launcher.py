"""Launches where torch's launcher reads a stream's handle in 32 bits. The driver is a C function made of Python."""

import ctypes
import struct
import sys

import pytest
import torch

from comfyui_kiln.backends.inductor.gpu import launcher

pytestmark = pytest.mark.torch_internals

FUNCTION, STREAM, ADDRESS = 0x1F4_0000_1000, 0x2A7_8000_2000, 0x7F3_0000_3000
KINDS, ARGUMENTS = "OOilKfd", (ADDRESS, None, -5, -(2**40), 2**63, 0.25, 1e-300)
FORMATS = "QQiqQfd"


class Windows:
    def __init__(self):
        self.by_torch, self.by_driver, self.error = [], [], 0
        self.cu_launch_kernel = launcher._LAUNCH_KERNEL(self._receive)

    def torchs_launch(self, *arguments):
        if arguments[-1] >= 2**31:
            raise OverflowError("Python int too large to convert to C long")
        self.by_torch.append(arguments)

    def _receive(self, *arguments):
        *launch, parameters, _ = arguments
        addresses = (ctypes.c_void_p * len(FORMATS)).from_address(parameters)
        values = (
            struct.unpack(kind, ctypes.string_at(address, struct.calcsize(kind)))[0]
            for kind, address in zip(FORMATS, addresses, strict=True)
        )
        self.by_driver.append((*launch, *values))
        return self.error

    def launch(self, stream, x=7):
        launcher.for_any_stream(self.torchs_launch)(FUNCTION, x, 2, 3, 4, 512, KINDS, ARGUMENTS, stream)


@pytest.fixture
def windows(monkeypatch):
    windows = Windows()
    monkeypatch.setattr(launcher, "_launch_kernel", lambda: windows.cu_launch_kernel)
    monkeypatch.setattr(launcher, "sys", type(sys)("sys"))
    launcher.sys.platform = "win32"
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cu130"))
    return windows


def test_a_side_stream_reaches_the_driver_whole(windows):
    windows.launch(STREAM)
    assert windows.by_driver == [(FUNCTION, 7, 2, 3, 128, 1, 1, 512, STREAM, ADDRESS, 0, *ARGUMENTS[2:])]


def test_the_default_stream_stays_with_torch(windows):
    windows.launch(0)
    assert (len(windows.by_torch), windows.by_driver) == (1, [])


def test_an_empty_grid_launches_nothing_and_an_error_is_raised(windows):
    windows.error = 701
    windows.launch(STREAM, x=0)
    assert not windows.by_driver
    with pytest.raises(RuntimeError, match="701"):
        windows.launch(STREAM)


@pytest.mark.parametrize(("platform", "release"), [("win32", "2.10.0+cu130"), ("linux", "2.9.1")])
def test_elsewhere_nothing_stands_before_torchs_launcher(windows, monkeypatch, platform, release):
    launcher.sys.platform = platform
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(release))
    assert launcher.for_any_stream(print) is print
