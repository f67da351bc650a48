"""The call into torch-tensorrt, whose import already asks torch about the card."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch_tensorrt
from torch.utils import _pytree as pytree
from torch_tensorrt.dynamo.conversion import TRTInterpreter, TRTInterpreterResult, _conversion

from .bindings import VARIES, Binding, Bindings, binding, require_same
from .keywords import Value
from .library import trt
from .packages import is_rtx
from .ranges import ShapeRange

_TENSORRT_LOGGER = "torch_tensorrt [TensorRT Conversion Context]"
_HARMLESS = ("ILayer::setName", "cudaError 35", "cudaError 100")
"""Two layers of one name, and the look for a card that follows any error."""


class _LoggedErrors(logging.Handler):
    """TensorRT only logs why a build failed, and torch-tensorrt then fails an assertion that has no message."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if not any(noise in record.getMessage() for noise in _HARMLESS):
            self.messages.append(record.getMessage())


class _RtxInterpreter(TRTInterpreter):
    """torch-tensorrt's own names no architecture, and loads what it has built, which takes a card."""

    def __init__(self, architecture: str, inputs: Bindings, outputs: Bindings, /, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._capability = getattr(trt.ComputeCapability, architecture.replace("sm_", "SM"))
        self._bindings = inputs, outputs

    def run(self) -> Any:
        self._construct_trt_network_def()
        network = self.ctx.net
        tensors = [
            *map(network.get_input, range(network.num_inputs)),
            *map(network.get_output, range(network.num_outputs)),
        ]
        require_same(*self._bindings, {tensor.name: self._binding_of(tensor) for tensor in tensors})
        config = self._populate_trt_builder_config()
        config.num_compute_capabilities = 1
        config.set_compute_capability(self._capability, 0)
        built = self.builder.build_serialized_network(network, config)
        engine = SimpleNamespace(serialize=lambda: built or b"")
        return TRTInterpreterResult(engine, self._input_names, self._output_names, False, False)

    def _binding_of(self, tensor: Any) -> Binding:
        smallest = largest = tuple(tensor.shape)
        if tensor.is_network_input and VARIES in largest:
            smallest, _, largest = self.optimization_profiles[0].get_shape(tensor.name)
        return binding(tensor.dtype, smallest, largest)


def compile_engine(
    program: torch.export.ExportedProgram,
    ranges: Sequence[ShapeRange],
    inputs: Bindings,
    outputs: Bindings,
    keywords: Mapping[str, Value],
    architecture: str,
) -> bytes:
    """One engine for the whole graph. `torch_tensorrt.compile` would leave parts of it, or all, to torch in silence."""
    arguments, _ = pytree.tree_unflatten(list(inputs), program.call_spec.in_spec)
    described = [_describe_input(each["dtype"], shapes) for each, shapes in zip(inputs.values(), ranges, strict=True)]
    interpreter = partial(_RtxInterpreter, architecture, inputs, outputs) if is_rtx() else TRTInterpreter
    logger, errors = logging.getLogger(_TENSORRT_LOGGER), _LoggedErrors()
    logger.addHandler(errors)
    try:
        with mock.patch.object(_conversion, "TRTInterpreter", interpreter):
            engine: bytes = torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine(
                program,
                arg_inputs=described,
                arg_input_binding_names=arguments,
                output_binding_names=pytree.tree_unflatten(list(outputs), program.call_spec.out_spec),
                **keywords,
            )
    except Exception as error:
        # The library's own message is the whole graph.
        cause = error.__cause__ or error
        reason = "; ".join(errors.messages) or str(cause) or type(cause).__name__
        raise RuntimeError(f"TensorRT error: no engine was built: {reason}") from error
    finally:
        logger.removeHandler(errors)
    if not engine:
        raise RuntimeError(f"TensorRT error: no engine was built: {'; '.join(errors.messages) or 'it gave no reason'}")
    return engine


def _describe_input(dtype_name: str, shapes: ShapeRange) -> Any:
    # Without an example it would make a random tensor the size of each weight.
    dtype = getattr(torch, dtype_name)
    example = torch.empty((), dtype=dtype).expand(shapes.example)
    if shapes.smallest == shapes.largest:
        return torch_tensorrt.Input(shape=shapes.example, dtype=dtype, torch_tensor=example)
    return torch_tensorrt.Input(
        min_shape=shapes.smallest, opt_shape=shapes.example, max_shape=shapes.largest, dtype=dtype, torch_tensor=example
    )
