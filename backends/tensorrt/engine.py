"""Runs a saved engine on torch's tensors. All its memory is torch's, so ComfyUI sees it and can handle a lack of it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..interface import Handle
from .bindings import VARIES, Binding, Bindings, binding, require_same
from .compiled_kernels import CompiledKernels
from .library import trt
from .packages import is_rtx

_ALIGNMENT = 256


@functools.cache
def _start_tensorrt() -> Any:
    """Returns the logger, which TensorRT keeps using for good."""
    logger = trt.Logger(trt.Logger.WARNING)
    trt.init_libnvinfer_plugins(logger, "")  # Some scatters are built from its plugins.
    return logger


class Engine:
    def __init__(
        self, folder: Path, handle: Handle, device: torch.device, *, on_scratch: Callable[[int], None]
    ) -> None:
        self._device, self._on_scratch = device, on_scratch
        inputs, outputs = dict(handle["inputs"]), dict(handle["outputs"])
        self._outputs: dict[str, torch.dtype] = {name: getattr(torch, each["dtype"]) for name, each in outputs.items()}
        self._kernels: CompiledKernels | None = None
        content = (folder / handle["engine"]).read_bytes()
        with torch.cuda.device(device):
            self._runtime = trt.Runtime(_start_tensorrt())
            self._engine = self._runtime.deserialize_cuda_engine(content)
            _require(self._engine is not None, "load the engine")
            names = list(map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)))
            self._check_tensors(names, inputs, outputs)
            self._context = self._create_context(content)
            _require(self._context is not None, "create a context for the engine")
            # On the default stream TensorRT would wait for the whole device in every call.
            self._stream = torch.cuda.Stream(device)
        self._inputs = {name: index for index, name in enumerate(inputs) if name in names}
        self._input_shapes: list[torch.Size] | None = None
        self._output_shapes: dict[str, tuple[int, ...]] = {}
        self._scratch_bytes = 0

    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        with torch.cuda.device(self._device):
            inputs = {name: _aligned(tensors[index]) for name, index in self._inputs.items()}
            self._set_shapes(inputs)
            outputs = {name: self._empty(self._output_shapes[name], dtype) for name, dtype in self._outputs.items()}
            scratch = self._empty((self._scratch_bytes,), torch.uint8)
            self._context.set_device_memory(scratch.data_ptr(), self._scratch_bytes)
            for name, tensor in (inputs | outputs).items():
                _require(self._context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
            caller = torch.cuda.current_stream(self._device)
            self._stream.wait_stream(caller)
            try:
                _require(self._context.execute_async_v3(self._stream.cuda_stream), "run the engine")
            finally:
                # This also keeps torch from reusing the scratch or an input while the engine is at work.
                caller.wait_stream(self._stream)
            if self._kernels:
                self._kernels.keep_once()
        return list(outputs.values())

    def _create_context(self, content: bytes) -> Any:
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not is_rtx():
            return self._engine.create_execution_context(strategy)
        self._config = self._engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(strategy)
        self._kernels = CompiledKernels(self._config, content, self._device)
        return self._engine.create_execution_context(self._config)

    def _check_tensors(self, names: list[str], inputs: Bindings, outputs: Bindings) -> None:
        engine = self._engine
        # torch-tensorrt turns some slice assignments into updates in place.
        if any(engine.get_aliased_input_tensor(name) for name in names if name not in inputs):
            raise RuntimeError("TensorRT error: the engine would write to its inputs")
        for name in names:
            form = engine.get_tensor_location(name), engine.get_tensor_format(name)
            if form != (trt.TensorLocation.DEVICE, trt.TensorFormat.LINEAR):
                raise RuntimeError(f"TensorRT error: the engine's {name} is no contiguous tensor on the card")
        require_same(inputs, outputs, {name: self._binding_of(name, name in inputs) for name in names})

    def _binding_of(self, name: str, is_input: bool) -> Binding:
        smallest = largest = tuple(self._engine.get_tensor_shape(name))
        if is_input and VARIES in largest:
            smallest, _, largest = self._engine.get_tensor_profile_shape(name, 0)
        return binding(self._engine.get_tensor_dtype(name), smallest, largest)

    def _set_shapes(self, inputs: dict[str, torch.Tensor]) -> None:
        shapes = [tensor.shape for tensor in inputs.values()]
        if shapes == self._input_shapes:
            return
        self._input_shapes = None
        for name, shape in zip(inputs, map(tuple, shapes), strict=True):
            _require(self._context.set_input_shape(name, shape), f"take the shape {shape} for {name}")
        self._output_shapes = {name: tuple(self._context.get_tensor_shape(name)) for name in self._outputs}
        # An empty tensor has no address to give.
        self._scratch_bytes = max(_ALIGNMENT, self._context.update_device_memory_size_for_shapes())
        self._on_scratch(self._scratch_bytes)
        self._input_shapes = shapes

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A slice of a larger buffer can start anywhere."""
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def _require(succeeded: bool, action: str) -> None:
    """TensorRT raises nothing: it logs the cause, and returns None or False."""
    if not succeeded:
        raise RuntimeError(f"TensorRT error: it could not {action}; its reason is in the log")
