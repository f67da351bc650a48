"""The functions of `driver/exports.h` and the driver's hooks, for Python."""

import contextlib
import ctypes
import itertools
import sys
import traceback
from ctypes import c_char_p, c_double, c_int, c_uint64, c_void_p

HOST_OFFSET = 1 << 41
SUCCESS, ILLEGAL_ADDRESS = 0, 700

# A PyDLL's calls keep the GIL.
_library = ctypes.PyDLL("libcuda.so.1")


def _function(name, result, *parameters):
    function = getattr(_library, f"mock_card_{name}")
    function.restype, function.argtypes = result, parameters
    return function


now = _function("now", c_double)
has_values = _function("has_values", c_int)
violation = _function("violation", None, c_char_p)
launch = _function("launch", c_int, c_void_p)
cubin_digest = _function("cubin_digest", c_uint64, c_char_p)
end_of_allocation = _function("end_of_allocation", c_uint64, c_uint64)
on_violation = _function("on_violation", None, c_void_p)
on_triton_launch = _function("on_triton_launch", None, c_void_p)
_pause_clock = _function("pause_clock", None)
_resume_clock = _function("resume_clock", None)
_is_capturing = _function("is_capturing", c_int, c_void_p)
_capture_work = _function("capture_work", None, c_void_p, c_void_p, c_void_p, c_void_p)

# Never dropped, since a graph may be destroyed after Python has ended.
_captured_work = {}
_work_ids = itertools.count(1)


@contextlib.contextmanager
def unseen():
    """Hides what stands in for a kernel from the clock, and from Kiln, which watches what Python runs."""
    profile, trace = sys.getprofile(), sys.gettrace()
    sys.setprofile(None)
    sys.settrace(None)
    _pause_clock()
    try:
        yield
    finally:
        _resume_clock()
        sys.setprofile(profile)
        sys.settrace(trace)


def as_kernel(name, work):
    """Runs `work` and gives a CUDA error code. Any exception is a violation."""
    with unseen():
        try:
            work()
        except Exception as error:
            traceback.print_exc()
            violation(f"a fault in {name}: {error}".replace("\n", " ").encode())
            return ILLEGAL_ADDRESS
    return SUCCESS


def run_or_capture(stream, name, work):
    if not _is_capturing(stream):
        return as_kernel(name, work)
    work_id = next(_work_ids)
    _captured_work[work_id] = name, work
    _capture_work(stream, _replay, work_id, None)
    return SUCCESS


@ctypes.CFUNCTYPE(c_int, c_void_p)
def _replay(work_id):
    return as_kernel(*_captured_work[work_id])
