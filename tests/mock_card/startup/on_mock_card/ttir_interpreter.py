"""Runs the IR that a cubin was made from, on the launch's real grid and arguments, for many programs at once.

Every value is an array whose first axis is the programs. Its length is 1 where they all agree.
"""

import ctypes
import re

import numpy as np

from . import driver
from .ttir_arithmetic import elementwise
from .ttir_parser import DTYPES, NAME, parse_function

_PROGRAMS_AT_ONCE = 512
_PARAMETER = re.compile(rf"({NAME}): (!tt\.ptr<)?(\w+)>?( \{{[^}}]*divisibility = 16)?")


class KernelFault(Exception):
    """The kernel did what would crash a card, or give wrong values on one."""


class Kernel:
    def __init__(self, text):
        self._function = parse_function(text)
        self._parameters = _PARAMETER.findall(self._function.text)

    def read_arguments(self, pointers):
        arguments = {}
        for index, (name, is_pointer, element, is_aligned) in enumerate(self._parameters):
            dtype = np.dtype(np.int64 if is_pointer else DTYPES[element])
            arguments[name] = np.frombuffer(ctypes.string_at(pointers[index], dtype.itemsize), dtype)
            if is_aligned and arguments[name][0] % 16:
                raise KernelFault(f"{name} was compiled as a multiple of 16, and is {arguments[name][0]}")
        return arguments

    def run(self, grid, arguments):
        ids = np.indices(grid, np.int32).reshape(3, -1)
        with np.errstate(all="ignore"):
            for start in range(0, ids.shape[1], _PROGRAMS_AT_ONCE):
                programs = _Programs(grid, ids[:, start : start + _PROGRAMS_AT_ONCE], dict(arguments))
                programs.run(self._function.regions[0])


class _Programs:
    """Each method `op_NAME` takes that op and its operands, and gives its result or a list of them."""

    def __init__(self, grid, ids, values):
        self._grid, self._ids, self._values = grid, ids, values

    def run(self, region):
        for op in region:
            if op.name in ("yield", "return"):
                return self._read(op.operands)
            if op.name == "for":
                results = self._loop(op)
            else:
                results = getattr(self, f"op_{op.name}", elementwise)(op, *self._read(op.operands))
            if op.results:
                self._values.update(zip(op.results, results if isinstance(results, list) else [results], strict=True))
        return []

    def _read(self, names):
        return [self._values[name] for name in names]

    # Control flow

    def _loop(self, op):
        index, *limits = op.operands[:4]
        low, high, step = self._read(limits)
        carried_names, carried = op.operands[4::2], self._read(op.operands[5::2])
        if np.ptp(high - low):
            raise NotImplementedError("the mock needs a loop to be as long in every program")
        for offset in range(0, int((high - low)[0]), int(step[0])):
            self._values.update(zip(carried_names, carried, strict=True), **{index: low + offset})
            carried = self.run(op.regions[0])
        return carried

    def op_if(self, op, condition):
        if condition.all() != condition.any():
            raise NotImplementedError("the mock needs every program to take the same branch")
        taken = op.regions[:1] if condition.all() else op.regions[1:]
        return self.run(taken[0]) if taken else []

    def op_reduce(self, op, *arrays):
        axis = op.number("axis") + 1
        while arrays[0].shape[axis] > 1:
            arrays = self._combine(op, *zip(*(np.split(array, 2, axis) for array in arrays), strict=True))
        return [array.squeeze(axis) for array in arrays]

    def op_scan(self, op, *arrays):
        if "reverse = true" in op.text:
            raise NotImplementedError("the mock does not model a reversed scan")
        axis = op.number("axis") + 1
        totals = []
        for slices in zip(*(np.split(array, array.shape[axis], axis) for array in arrays), strict=True):
            totals.append(self._combine(op, totals[-1], slices) if totals else slices)
        return [np.concatenate(np.broadcast_arrays(*slices), axis) for slices in zip(*totals, strict=True)]

    def _combine(self, op, firsts, seconds):
        """The region of a reduction or scan is written for scalars, and here runs on arrays."""
        axes = [1] * (firsts[0].ndim - 1)
        values = {name: value.reshape(-1, *axes) for name, value in self._values.items() if value.ndim == 1}
        values.update(zip(op.region_arguments, [*firsts, *seconds], strict=True))
        return _Programs(self._grid, self._ids, values).run(op.regions[0])

    def op_assert(self, op, condition):
        if not condition.all():
            raise KernelFault(f"an assertion failed:{op.text}")

    def op_barrier(self, op, *operands):
        """A hint that changes no value."""

    op_assume = op_barrier

    # Sources of values

    def op_constant(self, op):
        literal = op.find(r" (?:dense<)?([^> ]+)")
        if literal in ("true", "false"):
            value = np.array(literal == "true")
        elif "0x" in literal:
            value = np.array(int(literal, 16), f"u{op.dtype.itemsize}").view(op.dtype)
        else:
            value = np.array(float(literal) if "." in literal else int(literal)).astype(op.dtype)
        return np.broadcast_to(value, (1, *op.shape))

    def op_get_program_id(self, op):
        return self._ids["xyz".index(op.first_word)]

    def op_get_num_programs(self, op):
        return np.array([self._grid["xyz".index(op.first_word)]], np.int32)

    def op_make_range(self, op):
        return np.arange(op.number("start"), op.number("end"), dtype=np.int32)[None]

    # Shapes and types

    def op_splat(self, op, scalar):
        return self.op_broadcast(op, scalar.reshape(-1, *[1] * len(op.shape)))

    def op_broadcast(self, op, array):
        return np.broadcast_to(array, (len(array), *op.shape))

    def op_reshape(self, op, array):
        return array.reshape(len(array), *op.shape)

    op_expand_dims = op_unsplat = op_reshape

    def op_trans(self, op, array):
        return array.transpose(0, *(int(axis) + 1 for axis in op.find(r"i32: ([\d, ]+)").split(",")))

    def op_bitcast(self, op, array):
        return array if op.is_pointer else np.ascontiguousarray(array).view(op.dtype)

    def op_dot(self, op, left, right, addend):
        return (left.astype(np.float64) @ right.astype(np.float64)).astype(op.dtype) + addend

    # Memory

    def op_addptr(self, op, addresses, offsets):
        return addresses + offsets.astype(np.int64) * np.dtype(DTYPES[op.find(r"ptr<(\w+)")]).itemsize

    def op_load(self, op, addresses, mask=True, other=None):
        addresses, mask, other = np.broadcast_arrays(
            addresses, mask, np.zeros((), op.dtype) if other is None else other
        )
        loaded = other.copy()
        if mask.any():
            memory, indices = _memory_at(addresses[mask], op.dtype)
            loaded[mask] = memory[indices]
        return loaded

    def op_store(self, op, addresses, stored, mask=True):
        addresses, stored, mask = np.broadcast_arrays(addresses, stored, mask)
        if mask.any():
            memory, indices = _memory_at(addresses[mask], op.dtype)
            memory[indices] = stored[mask]


def _memory_at(addresses, dtype):
    """An array over the span of these addresses, which must be in one allocation, and their indices in it."""
    start, end = int(addresses.min()), int(addresses.max()) + dtype.itemsize
    if driver.end_of_allocation(start) < end:
        raise KernelFault(f"an illegal address in {start:#x}..{end:#x}")
    span = (ctypes.c_char * (end - start)).from_address(start + driver.HOST_OFFSET)
    return np.frombuffer(span, dtype), (addresses - start) // dtype.itemsize
