"""Runs a wrapper on stand-ins, so that its own code works out every size, grid and scalar argument."""

import builtins
import functools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..cpu.calls import Kernels
from ..library import Entry, address_of
from .recording import Recording, Value, whole_numbers
from .steps import Address, Buffer, Constant, Layout, NativeCall, Operand, Step, Stream, Unplannable

_ARITHMETIC = ("abs", "bool", "complex", "float", "int", "len", "max", "min", "pow", "round")
_KEEP_NOTHING = ("extern_kernels.", "kiln_attention", "kiln_kitchen_linear", "kiln_int8_fastest", "assert_")
"""Any other function gets tensors with memory of their own, as an attention override may store its keys."""

_guards: Any = torch._C._dynamo.guards


@dataclass
class Trace:
    inputs: list[Buffer]
    steps: list[Step]
    outputs: list[Operand]
    allocator: str


class _Foreign:
    """A function of the wrapper's globals, or a namespace on the way to one."""

    def __init__(self, recording: Recording, path: str, real: Any) -> None:
        self.__recording, self.__path, self.__real = recording, path, real

    def __getattr__(self, name: str) -> Any:
        return _as_traced(self.__recording, f"{self.__path}.{name}", getattr(self.__real, name))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        may_keep = not (self.__path.startswith(_KEEP_NOTHING) or _is_functional(self.__real))
        result = self.__recording.call(self.__path, arguments, keywords, may_keep=may_keep)
        return result if may_keep else keywords.get("out", result)


def _is_functional(function: Any) -> bool:
    is_aten = isinstance(function, torch._ops.OpOverload) and function.namespace == "aten"
    return is_aten and not any(argument.alias_info for argument in function._schema.arguments)


def _as_traced(recording: Recording, path: str, real: Any) -> Any:
    return _Foreign(recording, path, real) if callable(real) or isinstance(real, types.ModuleType) else real


class _TracedKernels(Kernels):
    def __init__(self, kernels: Kernels, recording: Recording) -> None:
        self._library, self._recording = kernels._library, recording

    def _empty(self, size: Sequence[int], dtype: torch.dtype) -> Any:
        return self._recording.empty(size, dtype)

    def _run(self, name: str, *fields: Any) -> None:
        # The size of a workspace depends on whether an optional tensor is there, but not on where.
        floats = self._workspace_floats(name, [1 if isinstance(field, Address) else field for field in fields])
        arguments = self._empty((floats,), torch.float32).data_ptr(), torch.get_num_threads(), *fields
        self._recording.steps.append(NativeCall(address_of(self._library[f"{name}_step"]), arguments))


class _Tracer:
    def __init__(self, inputs: Sequence[torch.Tensor], allocator: str) -> None:
        self.recording = Recording(allocator)
        self.inputs = {Buffer(f"input{index}", _layout(tensor)): tensor for index, tensor in enumerate(inputs)}

    def globals_like(self, real: dict[str, Any]) -> dict[str, Any]:
        names: dict[str, Any] = {}
        for name, value in real.items():
            is_defined_there = isinstance(value, types.FunctionType) and value.__globals__ is real
            names[name] = types.FunctionType(value.__code__, names) if is_defined_there else self._stand_in(name, value)
        names.update(
            __builtins__={name: getattr(builtins, name) for name in _ARITHMETIC},
            math=real["math"],
            device=torch.device,
            empty_strided_cpu=functools.partial(self.recording.allocate, "empty_strided_cpu"),
            empty_strided_cuda=functools.partial(self.recording.allocate, "empty_strided_cuda"),
            reinterpret_tensor=Value.reinterpret,
            get_raw_stream=Stream,
            launch_on_gpu=self._launch,
            assert_size_stride=self._assert_size,
            assert_size_stride_grouped=self._assert_sizes,
            assert_tensor_metadata=self._assert_layout,
            copy_if_misaligned=self._aligned,
            copy_misaligned=self._aligned,
        )
        return names

    def _stand_in(self, name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return Value(self.recording, Operand(Buffer(name, _layout(value))))
        if isinstance(value, Kernels):
            return _TracedKernels(value, self.recording)
        if isinstance(value, Entry):
            return functools.partial(self._call_entry, value)
        return _as_traced(self.recording, name, value)

    def _call_entry(self, entry: Entry, *arguments: Any) -> None:
        self.recording.steps.append(NativeCall(entry.address, entry.words(arguments)))

    def _launch(self, function: Any, *arguments: Any) -> None:
        self.recording.call("launch_on_gpu", (Constant(function), *arguments), {}, may_keep=False)

    def _assert_size(self, value: Value, size: Sequence[int], stride: Sequence[int], *note: str) -> None:
        if value.operand.layout is None and (tensor := self.inputs.get(value.operand.buffer)) is not None:
            # The plan holds each later call's inputs to the layouts of these.
            _guards.assert_size_stride(tensor, size, stride, *note)
        elif not _is_planned_as(value, size, stride):
            self.recording.call("assert_size_stride", (value, size, stride, *note), {}, may_keep=False)

    def _assert_sizes(self, values: Sequence[Value], sizes: Sequence[Any], strides: Sequence[Any], *note: str) -> None:
        for value, size, stride in zip(values, sizes, strides, strict=True):
            self._assert_size(value, size, stride, *note)

    def _assert_layout(
        self, value: Value, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, *note: str
    ) -> None:
        if _is_planned_as(value, size, stride) and value.dtype == dtype:
            return
        self.recording.call("assert_tensor_metadata", (value, size, stride, dtype, *note), {}, may_keep=False)
        if value.operand.buffer.layout is None:
            value.operand.buffer.layout = Layout(whole_numbers(size), whole_numbers(stride), dtype)

    def _aligned(self, value: Value) -> Value:
        """A plan looks at the alignment of all its inputs at once."""
        if value.operand.buffer not in self.inputs:
            raise Unplannable("the wrapper aligns a tensor that is no input")
        return value


def _is_planned_as(value: Value, size: Sequence[int], stride: Sequence[int]) -> bool:
    """Then an assertion need not be repeated at each call."""
    if value.operand.buffer.allocator is None or value.shape != tuple(size):
        return False
    return all(length == 1 or own == step for length, own, step in zip(size, value.stride(), stride, strict=True))


def _layout(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def trace(call: Callable[..., Any], inputs: Sequence[torch.Tensor], allocator: str) -> Trace:
    """Computes nothing. Raises, with any type of exception, if `call` does what the stand-ins do not provide."""
    tracer = _Tracer(inputs, allocator)
    traced = types.FunctionType(call.__code__, tracer.globals_like(call.__globals__))
    outputs = [
        value.operand for value in traced([Value(tracer.recording, Operand(buffer)) for buffer in tracer.inputs])
    ]
    for output in outputs:
        output.buffer.escapes = True
    return Trace(list(tracer.inputs), tracer.recording.steps, outputs, allocator)
