"""Stands in for what only a card can do: plain TensorRT's builder, and the runtime. torch-tensorrt is the real one.

Where torch-tensorrt would hand its lowered graph to TensorRT, the graph is kept as the "engine". The stand-in runtime
runs it on the CPU, through raw addresses and within the shape ranges, as TensorRT's documentation describes.
"""

import contextlib
import copy
import ctypes
import enum
import importlib.abc
import importlib.machinery
import importlib.metadata
import logging
import sys
import types
from pathlib import Path
from unittest import mock

import torch

TYPES = {torch.float32: "FLOAT", torch.float16: "HALF", torch.bfloat16: "BF16"}
GPU = types.SimpleNamespace(name="Stand-in", major=8, minor=6, multi_processor_count=82, total_memory=8 * 2**30)
ENGINES = []
EVENTS = []
FAULTS = {}


class Anything(type):
    """A class whose every attribute is another such class, which is enough for annotations and base classes."""

    def __getattr__(cls, name):
        if name.startswith("__") or name == "tensorrt_rtx":
            raise AttributeError(name)
        setattr(cls, name, Anything(name, (), {"__init__": lambda *_, **__: None}))
        return getattr(cls, name)


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name == "tensorrt":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        everything = Anything("tensorrt", (), {})
        module.__getattr__ = lambda name: getattr(everything, name)
        module.__version__, module.__file__ = "11.1.0.106", __file__
        module.tensorrt = module
        module.Runtime, module.Builder = Runtime, mock.MagicMock()
        module.NetworkDefinitionCreationFlag = enum.IntEnum("Flag", ["STRONGLY_TYPED"])


class Stream:
    def __init__(self, device=None, name="engine"):
        self.cuda_stream = name

    def wait_stream(self, other):
        EVENTS.append(f"{self.cuda_stream} waits for {other.cuda_stream}")


class Runtime:
    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, data):
        return ENGINES[int(data)] if data.isdigit() else None


class Engine:
    def __init__(self, interpreter):
        # A copy, as torch-tensorrt deletes the graph's constants after the build.
        self.graph, self.settings = copy.copy(interpreter.module), interpreter.compilation_settings
        self.inputs = dict(zip(interpreter._user_input_binding_names, interpreter.input_specs, strict=True))
        self.outputs = list(interpreter._user_output_binding_names)
        graph = self.graph.graph
        nodes = [*graph.find_nodes(op="placeholder"), *graph.output_node().args[0]]
        self._values = {name: node.meta["val"] for name, node in zip([*self.inputs, *self.outputs], nodes, strict=True)}
        self.num_io_tensors = len(self.inputs) + len(self.outputs)

    def serialize(self):
        ENGINES.append(self)
        return b"" if FAULTS.get("empty") else b"%d" % (len(ENGINES) - 1)

    def get_tensor_name(self, index):
        return [*self.inputs, *self.outputs][index]

    def get_aliased_input_tensor(self, name):
        return FAULTS.get("aliased")

    def get_tensor_location(self, name):
        return sys.modules["tensorrt"].TensorLocation.DEVICE

    def get_tensor_format(self, name):
        return getattr(sys.modules["tensorrt"].TensorFormat, FAULTS.get("format", "LINEAR"))

    def get_tensor_dtype(self, name):
        return types.SimpleNamespace(name=FAULTS.get("dtype") or TYPES[self._values[name].dtype])

    def get_tensor_shape(self, name):
        return [size if isinstance(size, int) else -1 for size in self._values[name].shape]

    def get_tensor_profile_shape(self, name, profile):
        return [self.inputs[name].shape[end] for end in ("min_shape", "opt_shape", "max_shape")]

    def create_runtime_config(self):
        return RuntimeConfig()

    def create_execution_context(self, config):
        return Context(self, config if isinstance(config, RuntimeConfig) else None)

    def run(self, tensors):
        return torch.fx.Interpreter(self.graph).run(*tensors, enable_io_processing=False)


class RuntimeCache(set):
    """The RTX edition's. It holds a kernel for any size, and by default one more for each size that has run."""

    def serialize(self):
        return ";".join(self).encode()

    def deserialize(self, data):
        self.update(data.decode().split(";"))
        return True


class RuntimeConfig:
    create_runtime_cache = RuntimeCache
    dynamic_shapes_kernel_specialization_strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        pass

    def set_runtime_cache(self, cache):
        self.cache = cache

    def compile_for(self, shapes):
        never = sys.modules["tensorrt"].DynamicShapesKernelSpecializationStrategy.NONE
        kernels = {"any size"} if self.dynamic_shapes_kernel_specialization_strategy is never else {"any size", shapes}
        EVENTS.extend(f"compile for {kernel}" for kernel in sorted(kernels - self.cache))
        self.cache |= kernels


class Context:
    def __init__(self, engine, config):
        self.engine, self.shapes, self.addresses, self.scratch_bytes = engine, {}, {}, 0
        self.config = config

    def set_input_shape(self, name, shape):
        spec = self.engine.inputs[name].shape
        low, high = (spec["min_shape"], spec["max_shape"]) if isinstance(spec, dict) else (spec, spec)
        if not all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True)):
            return False
        self.shapes[name], self.results = shape, None
        return True

    def get_tensor_shape(self, name):
        if self.results is None:
            zeros = [torch.zeros(self.shapes[each], dtype=self._dtype(each)) for each in self.engine.inputs]
            self.results = dict(zip(self.engine.outputs, self.engine.run(zeros), strict=True))
        return self.results[name].shape

    def update_device_memory_size_for_shapes(self):
        return FAULTS.get("scratch", 0)

    def set_device_memory(self, address, size):
        assert address
        self.scratch_bytes = size

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address % 64 == 0  # torch's CPU allocator aligns to 64 bytes, its CUDA allocator to 512.

    def execute_async_v3(self, stream):
        if self.config:
            self.config.compile_for(str(list(self.shapes.values())))
        EVENTS.append(f"run on {stream}")
        assert self.scratch_bytes >= self.update_device_memory_size_for_shapes()
        inputs = [self._tensor_at(name, self.shapes[name], self._dtype(name)) for name in self.engine.inputs]
        for name, result in zip(self.engine.outputs, self.engine.run(inputs), strict=True):
            self._tensor_at(name, result.shape, result.dtype).copy_(result)
        return True

    def _dtype(self, name):
        return self.engine.inputs[name].dtype.to(torch.dtype)

    def _tensor_at(self, name, shape, dtype):
        memory = (ctypes.c_byte * (torch.Size(shape).numel() * dtype.itemsize)).from_address(self.addresses[name])
        return torch.frombuffer(memory, dtype=dtype).view(shape)


def build_without_tensorrt(interpreter):
    from torch_tensorrt.dynamo.conversion import TRTInterpreterResult, UnsupportedOperatorException

    if missing := interpreter.validate_conversion():
        raise UnsupportedOperatorException(f"no converter for {sorted(missing)}")
    timings = Path(interpreter.compilation_settings.timing_cache_path)
    timings.write_bytes((timings.read_bytes() if timings.exists() else b"") + b"+")
    if "logged" in FAULTS:
        sys.modules["torch_tensorrt.logging"]._LOGGER.log(logging.ERROR, FAULTS["logged"])
        raise AssertionError
    engine = Engine(interpreter)
    return TRTInterpreterResult(engine, list(engine.inputs), engine.outputs, False, False)


def install(wheel):
    from comfyui_kiln.backends.tensorrt import backend, gpu, packages

    # The RTX edition may be installed, and must not be seen.
    sys.path.insert(0, str(wheel))
    importlib.metadata.packages_distributions = lambda: {"torch_tensorrt": [packages.PLAIN]}
    packages.installed_compiler = lambda: packages.PLAIN
    sys.meta_path.insert(0, Finder())
    sys.modules["dllist"] = types.SimpleNamespace(dllist=list)  # It looks for TensorRT's loaded libraries.
    cuda = torch.cuda
    cuda.current_device, cuda.mem_get_info = lambda: 0, lambda: (GPU.total_memory, GPU.total_memory)
    cuda.get_device_properties, cuda.get_device_capability = lambda _: GPU, lambda *_: (GPU.major, GPU.minor)
    from torch_tensorrt.dynamo.conversion import TRTInterpreter

    TRTInterpreter.run = build_without_tensorrt
    gpu.is_nvidia = backend.is_nvidia = lambda _: True
    cuda.get_device_name = lambda _: GPU.name
    cuda.device = type("device", (contextlib.nullcontext,), {})
    cuda.Stream, cuda.current_stream = Stream, lambda _: Stream(name="caller")
