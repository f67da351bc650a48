"""The call into torch-tensorrt, which cannot even be imported without a GPU."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch_tensorrt
from torch.utils import _pytree as pytree

from .keywords import Value
from .ranges import ShapeRange

_TENSORRT_LOGGER = "torch_tensorrt [TensorRT Conversion Context]"


class _LoggedErrors(logging.Handler):
    """TensorRT only logs why a build failed, and torch-tensorrt then fails an assertion that has no message."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def compile_engine(
    program: torch.export.ExportedProgram,
    examples: Sequence[torch.Tensor],
    ranges: Sequence[ShapeRange],
    input_names: Sequence[str],
    output_names: Sequence[str],
    keywords: Mapping[str, Value],
) -> bytes:
    """One engine for the whole graph. `torch_tensorrt.compile` would leave parts of it, or all, to torch in silence."""
    arguments, _ = pytree.tree_unflatten(list(input_names), program.call_spec.in_spec)
    inputs = [_describe_input(*pair) for pair in zip(examples, ranges, strict=True)]
    logger, errors = logging.getLogger(_TENSORRT_LOGGER), _LoggedErrors()
    logger.addHandler(errors)
    try:
        engine: bytes = torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine(
            program,
            arg_inputs=inputs,
            arg_input_binding_names=arguments,
            output_binding_names=pytree.tree_unflatten(list(output_names), program.call_spec.out_spec),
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
        raise RuntimeError("TensorRT error: the graph yielded no engine")
    return engine


def _describe_input(example: torch.Tensor, shapes: ShapeRange) -> Any:
    # Without an example it would make a random tensor the size of each weight.
    if shapes.smallest == shapes.largest:
        return torch_tensorrt.Input(shape=shapes.example, dtype=example.dtype, torch_tensor=example)
    return torch_tensorrt.Input(
        min_shape=shapes.smallest,
        opt_shape=shapes.example,
        max_shape=shapes.largest,
        dtype=example.dtype,
        torch_tensor=example,
    )
