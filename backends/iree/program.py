"""Runs a compiled module on torch's tensors. torch allocates the outputs and the workspace; IREE keeps nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import iree.runtime as runtime
import torch

from ...contract.sizes import evaluate
from ..interface import Handle
from .devices import open_device

_ALIGNMENT = 64
"""Compiled code assumes it of every buffer. torch's allocators give it; views and mapped files may not."""


class LoadedProgram:
    def __init__(self, folder: Path, handle: Handle, device: torch.device) -> None:
        self._torch_device = device
        self._device = open_device(handle["kind"], device)
        self._outputs = [(output["shape"], getattr(torch, output["dtype"])) for output in handle["outputs"]]
        instance = runtime.VmInstance()
        module = runtime.VmModule.copy_buffer(instance, (folder / handle["module"]).read_bytes())
        self._context = runtime.VmContext(instance, [runtime.create_hal_module(instance, self._device.hal), module])
        self._main = module.lookup_function("main")
        self._workspace_query = module.lookup_function("main$async_transients_size")

    def __call__(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        inputs = [tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor for tensor in inputs]
        input_shapes = [tensor.shape for tensor in inputs]
        outputs = [
            torch.empty([evaluate(size, input_shapes) for size in shape], dtype=dtype, device=self._torch_device)
            for shape, dtype in self._outputs
        ]
        device = self._device
        with device.lock:
            views = [device.lend(tensor) for tensor in (*inputs, *outputs)]
            with device.handed_over(max(self._workspace_bytes(views), _ALIGNMENT)) as workspace:
                self._invoke(self._main, [*views, workspace])
            for output, view in zip(outputs, views[len(inputs) :], strict=True):
                device.take_back(output, view)
        return outputs

    def _workspace_bytes(self, views: list[Any]) -> int:
        if self._workspace_query is None:  # a graph without intermediate values
            return 0
        # The query takes the asynchronous entry point's arguments, and looks only at the sizes of the views.
        unused = [views[0].get_buffer(), runtime.HalFence(0), runtime.HalFence(0)]
        return int(self._invoke(self._workspace_query, [*views, *unused]).get_variant(0))

    def _invoke(self, function: Any, references: Sequence[Any]) -> Any:
        arguments, results = runtime.VmVariantList(len(references)), runtime.VmVariantList(1)
        for reference in references:
            arguments.push_ref(reference)
        self._context.invoke(function, arguments, results)
        return results
