"""CUDA's runtime through ctypes, for the tests of the mock's own rules. A process without torch starts at once."""

import contextlib
import ctypes
from ctypes import byref, c_size_t, c_uint, c_void_p

THREAD_LOCAL, RELAXED = 1, 2
INFERRED_DIRECTION = 4


class CudaError(Exception):
    pass


class Dim3(ctypes.Structure):
    _fields_ = (("x", c_uint), ("y", c_uint), ("z", c_uint))


def call(name, *arguments):
    if code := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise CudaError(code)


def create(name, *arguments):
    """Calls a function whose first parameter receives a handle or an address."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def new_stream():
    return create("cudaStreamCreate")


def allocate(size, stream=None):
    return create("cudaMallocAsync", c_size_t(size), stream)


def pinned(size):
    return create("cudaMallocHost", c_size_t(size))


def free(address, stream=None):
    call("cudaFreeAsync", address, stream)


def copy(target, source, size, stream=None):
    call("cudaMemcpyAsync", target, source, c_size_t(size), INFERRED_DIRECTION, stream)


def launch(stream=None, grid=(1, 1, 1)):
    call("cudaLaunchKernel", None, Dim3(*grid), Dim3(32, 1, 1), None, c_size_t(0), stream)


def record_event(stream=None):
    event = create("cudaEventCreate")
    call("cudaEventRecord", event, stream)
    return event


def elapsed_ms(start, end):
    milliseconds = ctypes.c_float()
    call("cudaEventElapsedTime", byref(milliseconds), start, end)
    return milliseconds.value


@contextlib.contextmanager
def capture(stream, mode=THREAD_LOCAL):
    """Gives the handle that is the graph once the block ends."""
    graph = c_void_p()
    call("cudaStreamBeginCapture", stream, mode)
    yield graph
    call("cudaStreamEndCapture", stream, byref(graph))


def replay(graph, stream=None):
    instance = create("cudaGraphInstantiateWithFlags", graph, ctypes.c_ulonglong(0))
    call("cudaGraphLaunch", instance, stream)
    call("cudaGraphExecDestroy", instance)


def error_code(function, *arguments):
    try:
        function(*arguments)
    except CudaError as error:
        return error.args[0]
    return 0
