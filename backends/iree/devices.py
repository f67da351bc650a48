"""IREE's devices, and how torch's tensors get to them and back."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import iree.runtime as runtime
import numpy
import torch

from .dlpack import Describer
from .hip import hip_flags
from .targets import WORKER_STACK_BYTES
from .workspace import WORKSPACE

_ELEMENT_TYPES = {
    torch.float64: runtime.HalElementType.FLOAT_64,
    torch.float32: runtime.HalElementType.FLOAT_32,
    torch.float16: runtime.HalElementType.FLOAT_16,
    torch.bfloat16: runtime.HalElementType.BFLOAT_16,
    torch.float8_e4m3fn: runtime.HalElementType.FLOAT_8_E4M3_FN,
    torch.float8_e4m3fnuz: runtime.HalElementType.FLOAT_8_E4M3_FNUZ,
    torch.float8_e5m2: runtime.HalElementType.FLOAT_8_E5M2,
    torch.float8_e5m2fnuz: runtime.HalElementType.FLOAT_8_E5M2_FNUZ,
    torch.complex64: runtime.HalElementType.COMPLEX_64,
    torch.complex128: runtime.HalElementType.COMPLEX_128,
    torch.int64: runtime.HalElementType.INT_64,
    torch.int32: runtime.HalElementType.INT_32,
    torch.int16: runtime.HalElementType.INT_16,
    torch.int8: runtime.HalElementType.INT_8,
    torch.uint8: runtime.HalElementType.INT_8,
    torch.bool: runtime.HalElementType.BOOL_8,
}


class Device:
    """The CPU, whose memory IREE and torch share."""

    def __init__(self, hal: Any, torch_device: torch.device) -> None:
        self.hal = hal
        self.lock = threading.Lock()
        """Held for a call: neither a context nor the workspace can serve two."""
        self._torch_device = torch_device
        self._describer = Describer()

    def lend(self, tensor: torch.Tensor) -> Any:
        """A buffer view of a contiguous tensor, which the caller keeps alive."""
        return runtime.HalBufferView(self._buffer(tensor), list(tensor.shape), _ELEMENT_TYPES[tensor.dtype])

    @contextlib.contextmanager
    def handed_over(self, workspace_bytes: int) -> Iterator[Any]:
        """Surrounds IREE's work on lent tensors, and gives it a buffer for its intermediate values."""
        workspace = WORKSPACE.take(workspace_bytes, self._torch_device)
        yield self._buffer(workspace)

    def take_back(self, tensor: torch.Tensor, view: Any) -> None:
        """Makes what IREE wrote to a lent tensor visible in it. In shared memory it is already."""

    def _buffer(self, tensor: torch.Tensor) -> Any:
        return self.hal.from_dlpack_capsule(self._describer.capsule(tensor.data_ptr(), tensor.nbytes)).get_buffer()


class _Gpu(Device):
    """CUDA or ROCm. IREE shares torch's primary context, but works on a non-blocking stream of its own."""

    @contextlib.contextmanager
    def handed_over(self, workspace_bytes: int) -> Iterator[Any]:
        # Queued work may still fill the inputs, or use the memory that torch has handed out again for the outputs.
        # The other direction needs nothing: the entry point returns when IREE's stream is done.
        with torch.cuda.device(self._torch_device), super().handed_over(workspace_bytes) as workspace:
            torch.cuda.current_stream(self._torch_device).synchronize()
            yield workspace


class _Vulkan(Device):
    """torch cannot address Vulkan's memory, so CPU tensors are copied in and out."""

    @contextlib.contextmanager
    def handed_over(self, workspace_bytes: int) -> Iterator[Any]:
        allocator = self.hal.allocator
        yield allocator.allocate_buffer(runtime.MemoryType.DEVICE_LOCAL, runtime.BufferUsage.DEFAULT, workspace_bytes)

    def take_back(self, tensor: torch.Tensor, view: Any) -> None:
        _as_bytes(tensor)[:] = _mapped(view.get_buffer(), tensor.nbytes)

    def _buffer(self, tensor: torch.Tensor) -> Any:
        buffer = self.hal.allocator.allocate_buffer(
            runtime.MemoryType.HOST_LOCAL | runtime.MemoryType.DEVICE_VISIBLE,
            runtime.BufferUsage.DEFAULT | runtime.BufferUsage.MAPPING,
            tensor.nbytes,
        )
        _mapped(buffer, tensor.nbytes)[:] = _as_bytes(tensor)
        return buffer


def _as_bytes(tensor: torch.Tensor) -> Any:
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


def _mapped(buffer: Any, size: int) -> Any:
    return buffer.map().asarray([size], numpy.dtype(numpy.uint8))


@functools.cache
def open_device(kind: str, device: torch.device) -> Device:
    """One for all artifacts, so that they share threads and memory."""
    if kind == "cpu":
        runtime.flags.parse_flags(
            f"--task_topology_max_group_count={torch.get_num_threads()}",
            f"--task_worker_stack_size={WORKER_STACK_BYTES}",
            "--task_worker_spin_us=0",  # torch needs the cores between calls
        )
        return Device(runtime.get_driver("local-task").create_default_device(), device)
    if kind == "hip":
        runtime.flags.parse_flags(*hip_flags())
    driver = runtime.get_driver(kind)
    if kind == "vulkan":
        return _Vulkan(driver.create_default_device(), device)
    index = torch.cuda.current_device() if device.index is None else device.index
    with torch.cuda.device(index):  # IREE makes the device's context the current one
        return _Gpu(driver.create_device_by_uri(f"{kind}://{index}"), torch.device("cuda", index))
