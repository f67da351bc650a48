"""The card, as torch's launcher, allocator and device queries show it."""

import atexit
import contextlib
import functools
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import triton
from torch._inductor import cpp_builder
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from card.attention import AttentionKernels, pytorch_attention
from card.counts import Counts, Launch, Memory, OnHost, OpCounter
from card.interpreter import Kernel
from comfyui_kiln.backends.described_card import answering_for
from comfyui_kiln.backends.ops.fastest_attention import CHOOSER
from comfyui_kiln.backends.ops.int8 import with_int8_copies
from comfyui_kiln.contract.card import typical_card
from comfyui_kiln.worker.precision import lower_precision
from comfyui_kiln.worker.stand_ins import StandIns
from inductor.programs import BACKEND, build, export

CUDA = torch.device("cuda", 0)
STREAM = 0x57EA
WARP = 32
ARCHITECTURES = "sm_86", "sm_89", "sm_90", "sm_120"

_PARAMETER_BYTES = {"O": 8, "K": 8, "l": 8, "L": 8, "d": 8, "i": 4, "I": 4, "f": 4}
_KERNELS = {}
"""By their cubins."""
_BUILT = {}


@dataclass(frozen=True)
class Artifact:
    folder: Path
    handle: dict
    program: torch.export.ExportedProgram
    int8_copies: list[int]

    @property
    def source(self):
        return (self.folder / "wrapper.py").read_text()


@functools.cache
def _scratch():
    folder = Path(tempfile.mkdtemp(prefix="card-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.cache
def _read_cubin(cubin, name):
    """Its architecture, and the size of each parameter."""
    (file := _scratch() / "read.cubin").write_bytes(cubin)
    dump = subprocess.run([triton.knobs.nvidia.cuobjdump.path, "-elf", file], capture_output=True, text=True).stdout
    assert f".text.{name}" in dump
    sizes = re.findall(r"Ordinal\s*:\s*(\w+)\s+Offset\s*:\s*\w+\s+Size\s*:\s*(\w+)", dump)
    architecture = re.search(r"\bsm=(\d+)", dump)[1]
    return f"sm_{architecture}", [size for _, size in sorted((int(a, 16), int(b, 16)) for a, b in sizes)]


def _compile_and_remember(source, *, compile, **options):
    compiled = compile(source, **options)
    _KERNELS[compiled.asm["cubin"]] = Kernel(source)
    return compiled


def _no_cpp_compiler():
    raise AssertionError("this recipe must not need a C++ compiler")


def _run_on_host_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "_DeviceGuard", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(
        torch._C._dynamo.guards,
        "_empty_strided_cuda",
        lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype),
    )


class Card:
    """A context manager.

    Without `computes` it counts blocks of any size, and their results mean nothing. Matrix work is left out, and a
    Triton kernel's bytes are estimated from two of its programs.
    """

    def __init__(self, architecture="sm_89", *, computes=True):
        self.architecture, self.computes = architecture, computes
        self.properties = typical_card(architecture)
        self.log = []
        """Each Triton launch as the driver gets it: name, blocks, threads, stream, and (bytes, value) by parameter."""
        self._counts, self._memory = Counts(), Memory()

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(answering_for(self.properties, CUDA.index))
        patch = self._stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(_scratch() / "inductor"))
        patch.setenv("TRITON_CACHE_DIR", str(_scratch() / "triton"))
        patch.setattr(triton, "compile", functools.partial(_compile_and_remember, compile=triton.compile))
        patch.setattr(cpp_builder, "get_cpp_compiler", _no_cpp_compiler)
        patch.setattr(torch._C, "_StaticCudaLauncher", self)
        patch.setattr(torch.cuda, "synchronize", self._synchronize)
        self.attention = AttentionKernels(patch, self._synchronize)
        patch.setattr(CHOOSER, "_chosen", {})
        _run_on_host_memory(patch)
        return self

    def __exit__(self, *_):
        self._stack.close()

    def build(self, block, flags=()):
        """By the `wrapper` recipe and the owner's `flags`. A block that has a name is built once in a process."""
        key = block.name or block, block.precision, self.architecture, tuple(flags)
        if key not in _BUILT:
            with FakeTensorMode():
                inputs = [torch.empty(tensor.shape, dtype=tensor.dtype, device=CUDA) for tensor in block.tensors]
            with torch.no_grad(), pytorch_attention(), StandIns().installed():
                program = export(block.function, inputs, block.dynamic)
            folder = Path(tempfile.mkdtemp(dir=_scratch()))
            copies = lower_precision(program, block.precision)
            handle = build(program, inputs, "wrapper", folder, flags, self.architecture)
            _BUILT[key] = Artifact(folder, handle, program, copies)
        return _BUILT[key]

    def load(self, block, flags=()):
        artifact = self.build(block, flags)
        with OnHost(Counts()):
            return BACKEND.load(artifact.folder, artifact.handle, CUDA)

    @contextlib.contextmanager
    def counting(self):
        """Gives the `Counts` of what runs within. Memory that nothing has written yet reads as NaN there."""
        self._counts, self._memory = counts, memory = Counts(), Memory()
        try:
            with torch.inference_mode(), pytorch_attention(), OnHost(counts), OpCounter(counts, memory, self.computes):
                yield counts
        finally:
            self._counts, self._memory = Counts(), Memory()

    def run(self, program, tensors):
        """The results and `Counts` of one call of a loaded artifact, or of `Block.eager`, on copies of the tensors."""
        copies = [tensor.clone() for tensor in tensors] if self.computes else tensors
        with self.counting() as counts:
            return list(program(list(copies))), counts

    def steady_counts(self, block, flags=()):
        """Those of the artifact's second call, since its first one also prepares and chooses."""
        program = self.load(block, flags)
        tensors = with_int8_copies(block.tensors, self.build(block, flags).int8_copies)
        self.run(program, tensors)
        return self.run(program, tensors)[1]

    def _synchronize(self, *_):
        self._counts.synchronisations += 1

    def _load_kernel(self, file, name, shared_bytes, device):
        cubin = Path(file).read_bytes()
        architecture, parameter_bytes = _read_cubin(cubin, name)
        assert architecture == self.architecture
        function = name, _KERNELS[cubin], parameter_bytes
        return (None, function, 0, 0) if torch.__version__ >= "2.14" else (function, 0, 0)

    def _launch_kernel(self, function, x, y, z, warps, shared_bytes, kinds, arguments, stream):
        name, kernel, parameter_bytes = function
        assert [_PARAMETER_BYTES[kind] for kind in kinds] == parameter_bytes
        assert type(arguments) is tuple
        assert stream == STREAM
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            values = [self._value(kind, argument) for kind, argument in zip(kinds, arguments, strict=True)]
            # Triton appends pointers to scratch memory.
            named = dict(zip(kernel.parameters, values, strict=False))
            moved = self._execute(name, kernel, (x, y, z), named)
        self._counts.kernels.append(Launch(name, moved, x * y * z))
        shown = [bool(value) if kernel.parameters[key].startswith("*") else value for key, value in named.items()]
        self.log.append(
            [name, x * y * z, warps * WARP, stream, list(map(list, zip(parameter_bytes, shown, strict=False)))]
        )

    def _execute(self, name, kernel, grid, arguments):
        if not self.computes:
            return kernel.estimate_bytes(grid, arguments)
        traffic = kernel.run(grid, arguments)
        for span in traffic.spans():
            self._memory.check(name, *span)
        return traffic.bytes()

    def _value(self, kind, argument):
        if kind == "O" and isinstance(argument, torch.Tensor):
            self._counts.driver_queries += 1  # cuPointerGetAttribute
            return argument.data_ptr()
        if kind == "O" and argument is None:
            return 0
        assert isinstance(argument, float if kind in "fd" else int)
        return argument
