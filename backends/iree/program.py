"""Runs a compiled module on torch's tensors."""

import functools
import threading
from pathlib import Path
from typing import Any

import iree.runtime as runtime
import torch

_ALIGNMENT = 64
"""Compiled code assumes it of every buffer. torch's allocators give it; views and mapped files may not."""

_ELEMENT_TYPES = {
    torch.float64: "FLOAT_64",
    torch.float32: "FLOAT_32",
    torch.float16: "FLOAT_16",
    torch.bfloat16: "BFLOAT_16",
    torch.float8_e4m3fn: "FLOAT_8_E4M3_FN",
    torch.float8_e4m3fnuz: "FLOAT_8_E4M3_FNUZ",
    torch.float8_e5m2: "FLOAT_8_E5M2",
    torch.float8_e5m2fnuz: "FLOAT_8_E5M2_FNUZ",
    torch.complex64: "COMPLEX_64",
    torch.complex128: "COMPLEX_128",
    torch.int64: "INT_64",
    torch.int32: "INT_32",
    torch.int16: "INT_16",
    torch.int8: "INT_8",
    torch.uint8: "INT_8",
    torch.bool: "BOOL_8",
}


@functools.cache
def _open(driver: str, index: int | None) -> Any:
    if driver == "local-task":
        runtime.flags.parse_flags(f"--task_topology_max_group_count={torch.get_num_threads()}", "--task_worker_stack_size=2097152")
    return runtime.get_driver(driver).create_default_device()


class LoadedProgram:
    def __init__(self, path: Path, driver: str, device: torch.device) -> None:
        self._device = _open(driver, device.index)
        instance = runtime.VmInstance()
        module = runtime.VmModule.copy_buffer(instance, path.read_bytes())
        self._context = runtime.VmContext(instance, [runtime.create_hal_module(instance, self._device), module])
        self._function = module.lookup_function("main")
        self._lock = threading.Lock()

    def _lend(self, tensor: torch.Tensor) -> Any:
        if tensor.data_ptr() % _ALIGNMENT:
            tensor = tensor.clone()
        raw = self._device.from_dlpack_capsule(torch.utils.dlpack.to_dlpack(tensor.detach().view(-1).view(torch.uint8)))
        return runtime.HalBufferView(raw.get_buffer(), list(tensor.shape), getattr(runtime.HalElementType, _ELEMENT_TYPES[tensor.dtype]))

    def __call__(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        arguments, results = runtime.VmVariantList(len(inputs)), runtime.VmVariantList(1)
        for tensor in inputs:
            arguments.push_ref(self._lend(tensor))
        with self._lock:
            self._context.invoke(self._function, arguments, results)
        views = [results.get_as_object(index, runtime.HalBufferView) for index in range(len(results))]
        return [torch.from_dlpack(self._device.create_dlpack_capsule(view, 1, 0)) for view in views]
