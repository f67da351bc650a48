"""Runs a compiled Triton kernel's source in Triton's interpreter, on raw addresses of host memory."""

import bisect
import contextlib
import functools
import itertools
import math
import types
from collections import defaultdict

import numpy
import pytest
import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder
from triton.runtime.jit import JITFunction

_ARGUMENT_TYPES = {"i32": numpy.int32, "i64": numpy.int64, "fp32": numpy.float32, "fp64": numpy.float64}
_MOST_LANES = 1 << 18
_SECTOR_BYTES = 32
_CACHED_BYTES = 64 << 10


class Kernel:
    """What Triton compiled a cubin from."""

    def __init__(self, source):
        self.function = source.fn
        names = self.function.arg_names
        self.constants = {names[index]: value for (index,), value in source.constants.items()}
        self.parameters = {name: kind for name, kind in source.signature.items() if name not in self.constants}
        self.multiples_of_16 = {names[index] for (index,), hints in source.attrs.items() if hints}
        # A persistent reduction has a further block, whose length is in its source.
        self._most_lanes = _MOST_LANES >> 10 if "R0_BLOCK: tl.constexpr =" in self.function.src else _MOST_LANES

    def run(self, grid, arguments):
        """`arguments` are numbers, by parameter. Returns the launch's `Traffic`."""
        traffic = Traffic(self._pointers(arguments))
        grid, constants = _in_fewer_programs(grid, self.constants, self._most_lanes)
        self._interpret(grid, itertools.product(*map(range, grid)), arguments, constants, traffic)
        return traffic

    def estimate_bytes(self, grid, arguments):
        """The first program's sectors, times the programs, which is quick at any size.

        A buffer that stays in the nearest cache, such as a bias, counts once, and so do a product's operands, as
        they do for a library's. The last program shows a buffer's size.
        """
        first, last = Sectors(self._pointers(arguments)), Sectors(self._pointers(arguments))
        self._interpret(grid, [(0, 0, 0)], arguments, self.constants, first)
        self._interpret(grid, [tuple(length - 1 for length in grid)], arguments, self.constants, last)
        moved = 0
        for buffer, sectors in first.touched.items():
            size = _SECTOR_BYTES * (1 + max(sectors | last.touched[buffer]))
            fetched = _SECTOR_BYTES * len(sectors) * math.prod(grid)
            moved += min(size, fetched) if size <= _CACHED_BYTES or "tl.dot(" in self.function.src else fetched
        return moved

    def _pointers(self, arguments):
        return sorted(value for name, value in arguments.items() if self.parameters[name].startswith("*"))

    def _interpret(self, grid, programs, arguments, constants, traffic):
        for name in self.multiples_of_16 & arguments.keys():
            assert arguments[name] % 16 == 0, f"{self.function.__name__} was compiled for a {name} divisible by 16"
        with _interpreting(self.function, traffic):
            values = {name: _scalar(value, self.parameters[name]) for name, value in arguments.items()}
            interpreter_builder.set_grid_dim(*grid)
            for program in programs:
                interpreter_builder.set_grid_idx(*program)
                self.function(**values, **constants)


class Sectors:
    """What one program reads and writes, in the units that a card fetches. A strided access pays for the gaps."""

    def __init__(self, pointers):
        self._pointers = pointers
        self.touched = defaultdict(set)
        """By the access and the buffer's address."""

    def note(self, access, pointers, mask):
        if (addresses := _addresses(pointers, mask)).size:
            start = _buffer_of(addresses, self._pointers)
            self.touched[access, start].update(numpy.unique((addresses - start) // _SECTOR_BYTES).tolist())


class Traffic:
    """The memory that one launch touches. A byte counts once if it is read, and once if it is written."""

    def __init__(self, pointers):
        self._pointers = pointers
        self._touched = {}

    def note(self, access, pointers, mask):
        addresses = _addresses(pointers, mask)
        if addresses.size:
            size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            start = _buffer_of(addresses, self._pointers)
            indices = (addresses - start) // size
            touched = self._touched.get((access, start, size), numpy.zeros(0, bool))
            if indices.max() >= touched.size:
                touched = numpy.pad(touched, (0, 2 * indices.max() + 1 - touched.size))
            touched[indices] = True
            self._touched[access, start, size] = touched

    def bytes(self):
        return sum(size * int(touched.sum()) for (_, _, size), touched in self._touched.items())

    def spans(self):
        """The first address and the end of each buffer's touched part."""
        for (_, start, size), touched in self._touched.items():
            yield start + size * int(touched.argmax()), start + size * (touched.size - int(touched[::-1].argmax()))


def _addresses(pointers, mask):
    return pointers.data[numpy.broadcast_to(mask.data, pointers.data.shape)].astype(numpy.int64)


def _buffer_of(addresses, pointers):
    assert addresses.min() >= pointers[0], "a kernel reaches below its buffers"
    return pointers[bisect.bisect(pointers, addresses.min()) - 1]


def _in_fewer_programs(grid, constants, most):
    """The interpreter's time goes by programs. Half as many, with blocks twice as long, cover the same indices."""
    grid, constants = list(grid), dict(constants)
    lanes = numpy.prod([value for name, value in constants.items() if name.endswith("BLOCK")] or [1])
    for axis, name in enumerate(("XBLOCK", "YBLOCK")):
        while name in constants and grid[axis] % 2 == 0 and grid[2] == 1 and lanes < most:
            grid[axis], constants[name], lanes = grid[axis] // 2, constants[name] * 2, lanes * 2
    return grid, constants


def _scalar(value, kind):
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(TensorHandle(numpy.array([value], _ARGUMENT_TYPES.get(kind, numpy.uint64)), dtype), dtype)


@functools.cache
def _interpreted(function):
    return InterpretedFunction(function).rewrite()


class _Libdevice:
    """NVIDIA's math library, which the interpreter lacks. torch has the same functions by the same names."""

    def __getattr__(self, name):
        function = getattr(torch, {"nearbyint": "round", "isinfd": "isinf"}.get(name, name))

        def call(*operands):
            operands = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
            result = function(*(torch.from_numpy(numpy.array(operand.handle.data)) for operand in operands)).numpy()
            return _tensor(result, tl.int1 if result.dtype == bool else operands[0].dtype)

        return call


def _tensor(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)) if data.shape else dtype)


def _reduce_by_halves(self, operands):
    """As a card does. The interpreter's own way makes a Python call for each element."""
    axis = self.axis
    while operands[0].handle.data.shape[axis] > 1:
        halves = [
            [_tensor(half, operand.dtype) for half in numpy.split(operand.handle.data, 2, axis)] for operand in operands
        ]
        combined = self.combine_fn(*(first for first, _ in halves), *(second for _, second in halves))
        operands = tuple(combined) if isinstance(combined, tuple | tl.tuple) else (combined,)
    data = [operand.handle.data if self.keep_dims else operand.handle.data.squeeze(axis) for operand in operands]
    return [self.to_tensor(values, operand.dtype) for values, operand in zip(data, operands, strict=True)]


def _cast(source, target, *, otherwise):
    """The interpreter truncates to bf16 and loses carries in fp8, where a card rounds to the nearest."""
    if source.dtype.scalar != tl.float32 or target.scalar not in (tl.bfloat16, tl.float8e4nv):
        return otherwise(source, target)
    dtype, bits = (torch.bfloat16, torch.uint16) if target.scalar == tl.bfloat16 else (torch.float8_e4m3fn, torch.uint8)
    return TensorHandle(torch.from_numpy(numpy.array(source.data)).to(dtype).view(bits).numpy(), target.scalar)


@contextlib.contextmanager
def _interpreting(function, traffic):
    """TRITON_INTERPRET decides at import, and for good. This process must compile too."""
    load, store = interpreter_builder.create_masked_load, interpreter_builder.create_masked_store

    def noted_load(pointers, mask, *rest):
        traffic.note("read", pointers, mask)
        return load(pointers, mask, *rest)

    def noted_store(pointers, value, mask, *rest):
        traffic.note("write", pointers, mask)
        return store(pointers, value, mask, *rest)

    builder = vars(interpreter_builder)
    language = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch, numpy.errstate(all="ignore"):
        stack.callback(language.restore)
        patch.setattr(JITFunction, "__call__", lambda self, *args, **kwargs: _interpreted(self.fn)(*args, **kwargs))
        patch.setattr(interpreter.ReduceOps, "generic_reduce", _reduce_by_halves)
        patch.setitem(builder, "create_masked_load", noted_load)
        patch.setitem(builder, "create_masked_store", noted_store)
        patch.setitem(builder, "cast_impl", functools.partial(_cast, otherwise=interpreter_builder.cast_impl))
        to_float = interpreter_builder.create_fp_to_fp
        patch.setitem(builder, "create_fp_to_fp", lambda *a: _cast(*a[:2], otherwise=lambda *_: to_float(*a)))
        for names in (function.fn.__globals__, vars(triton_helpers)):
            patch.setitem(names, "libdevice", _Libdevice())
        yield
