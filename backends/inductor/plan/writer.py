"""Writes a trace as a Python function without branches, which only allocates, adds offsets and launches."""

import struct
from collections import defaultdict
from typing import Any

import torch

from ..library import MOST_WORDS, pack_words
from ..pool import SMALLEST_POOLED_BYTES
from .arena import ALIGNMENT, CPU_SPARE, GPU_SPARE, Need, place
from .steps import (
    Address,
    Buffer,
    Call,
    Constant,
    Layout,
    NativeCall,
    Operand,
    Stream,
    Unplannable,
    arguments_of,
    buffers_of,
)
from .trace import Trace

GPU_ALIGNMENT = 16
"""What Triton's kernels assume of their pointers."""

_LARGEST_EARLY_BYTES = 1 << 20
"""A buffer up to this size is allocated ahead of the C calls before it, so as not to split their table."""

_LITERALS = (type(None), bool, int, float, str, torch.dtype)
_OBJECTS = (complex, torch.device, torch.layout, torch.memory_format)


def write_plan(trace: Trace) -> tuple[str, dict[str, Any]]:
    """The source of `plan(inputs)`, and what it needs among its globals beside the wrapper's."""
    writer = _Writer(trace)
    return "def plan(inputs):\n" + "".join(f"    {line}\n" for line in writer.lines), writer.constants


def _needs(trace: Trace) -> dict[Buffer, Need]:
    uses = defaultdict(list)
    for index, buffers in enumerate([*map(buffers_of, trace.steps), [output.buffer for output in trace.outputs]]):
        for buffer in buffers:
            uses[buffer].append(index)
    return {buffer: Need(at[0], at[-1], buffer.layout.nbytes if buffer.layout else 0) for buffer, at in uses.items()}


class _Writer:
    def __init__(self, trace: Trace) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self._trace, self._needs = trace, _needs(trace)
        self._on_gpu = trace.allocator != "empty_strided_cpu"
        self._results = {step.result for step in trace.steps if isinstance(step, Call)}
        self._variables: dict[Buffer, list[str]] = {buffer: [buffer.name] for buffer in trace.inputs}
        """Those that keep each buffer alive."""
        self._addresses: dict[Buffer, str] = {}
        self._waiting: list[NativeCall] = []
        self._dead: list[str] = []
        self._place_buffers()
        self._write_head()
        for index in range(len(trace.steps) + 1):
            self._write_step(index)

    def _place_buffers(self) -> None:
        made = {buffer: need for buffer, need in self._needs.items() if buffer.allocator or buffer in self._results}
        own = {buffer: made.pop(buffer) for buffer in list(made) if buffer.allocator == self._trace.allocator}
        placement = place(
            {buffer: need for buffer, need in own.items() if not buffer.escapes},
            {buffer: need for buffer, need in own.items() if buffer.escapes},
            list(made.values()),
            GPU_SPARE if self._on_gpu else CPU_SPARE,
        )
        self._arena = Buffer("arena", Layout((placement.arena.nbytes,), (1,), torch.uint8), self._trace.allocator)
        self._places = {buffer: Address(host or self._arena, at) for buffer, (host, at) in placement.places.items()}
        self._needs = {buffer: need for buffer, need in self._needs.items() if buffer not in self._places}
        self._needs.update(placement.hosts)
        if placement.arena.nbytes:
            self._needs[self._arena] = placement.arena

    def _write_head(self) -> None:
        inputs = [buffer for buffer in self._trace.inputs if buffer in self._needs]
        self.lines.append(f"[{', '.join(buffer.name for buffer in self._trace.inputs)}] = inputs")
        for buffer in inputs:
            assert buffer.layout is not None
            self.lines.append(f"assert_size_stride({buffer.name}, {buffer.layout.size}, {buffer.layout.stride})")
        arguments = [argument for step in self._trace.steps for argument in arguments_of(step)]
        if self._on_gpu:
            addressed = {argument.buffer for argument in arguments if isinstance(argument, Address)}
            if addresses := [self._keep_address(buffer) for buffer in inputs if buffer in addressed]:
                self.lines.append(f"if ({' | '.join(addresses)}) % {GPU_ALIGNMENT}: return plan(aligned(inputs))")
        self.lines.append("inputs.clear()")
        for index in {argument.device_index for argument in arguments if isinstance(argument, Stream)}:
            self.lines.append(f"stream{index} = get_raw_stream({index})")

    def _write_step(self, index: int) -> None:
        """The step after the last returns the outputs."""
        step = self._trace.steps[index] if index < len(self._trace.steps) else None
        if not isinstance(step, NativeCall):
            self._flush()
        for buffer, need in self._needs.items():
            if need.first == index and buffer.allocator:
                self._allocate(buffer)
        if step is None:
            self.lines.append(f"return {self._source(self._trace.outputs)}")
            return
        if isinstance(step, NativeCall):
            self._waiting.append(step)
        else:
            self._write_call(step)
        for buffer, need in self._needs.items():
            if need.last == index:
                self._dead += self._variables.pop(buffer, ())

    def _allocate(self, buffer: Buffer) -> None:
        assert buffer.layout is not None
        allocator, layout = buffer.allocator, buffer.layout
        if layout.nbytes > _LARGEST_EARLY_BYTES:
            self._flush()
        if allocator == "empty_strided_cpu" and layout.nbytes < SMALLEST_POOLED_BYTES:
            allocator = "empty_unpooled"
        self.lines.append(f"{buffer.name} = {allocator}({layout.size}, {layout.stride}, {layout.dtype})")
        self._variables[buffer] = [buffer.name]
        if buffer is self._arena:
            self._keep_address(buffer)

    def _keep_address(self, buffer: Buffer) -> str:
        name = self._addresses[buffer] = f"at_{buffer.name}"
        self.lines.append(f"{name} = {buffer.name}.data_ptr()")
        return name

    def _write_call(self, call: Call) -> None:
        keywords = (f"{name}={self._source(value)}" for name, value in call.keywords.items())
        line = f"{call.function}({', '.join([*map(self._source, call.arguments), *keywords])})"
        if call.result and self._needs[call.result].last > self._needs[call.result].first:
            line = f"{call.result.name} = {line}"
            self._variables[call.result] = [call.result.name]
        self.lines.append(line)

    def _flush(self) -> None:
        """Runs the waiting C calls from one table, and only then lets go of the buffers that they used."""
        if self._waiting:
            slots: dict[Buffer, int] = {}
            table: list[int | float] = []
            for call in self._waiting:
                if len(call.arguments) > MOST_WORDS:
                    raise Unplannable("a kernel has too many arguments")
                table += call.function, len(call.arguments)
                for argument in call.arguments:
                    if isinstance(argument, Address):
                        at = self._located(argument)
                        table += slots.setdefault(at.buffer, len(slots) + 1), at.offset
                    else:
                        table += 0, argument
            pack = self._constant(struct.Struct(f"{len(slots) + 1}q").pack)
            addresses = ", ".join(["0", *map(self._address, slots)])
            run = f"run_steps({self._constant(pack_words([*table, 0]))}, {pack}({addresses}))"
            self.lines.append(f"if failure := {run}: raise kernel_error(failure)")
            self._waiting = []
        if self._dead:
            self.lines.append(f"del {', '.join(self._dead)}")
            self._dead = []

    def _located(self, address: Address) -> Address:
        home = self._places.get(address.buffer)
        return address if home is None else Address(home.buffer, home.offset + address.offset)

    def _address(self, buffer: Buffer) -> str:
        return self._addresses.get(buffer, f"{buffer.name}.data_ptr()")

    def _tensor(self, operand: Operand) -> str:
        base, offset, layout = operand.buffer.name, operand.offset, operand.layout or operand.buffer.layout
        if layout is not None and (home := self._places.get(operand.buffer)):
            base = self._viewed_as(home.buffer, layout.dtype)
            offset += home.offset // layout.dtype.itemsize
        elif layout is None or (layout, offset) == (operand.buffer.layout, 0):
            return base
        return f"reinterpret_tensor({base}, {layout.size}, {layout.stride}, {offset})"

    def _viewed_as(self, home: Buffer, dtype: torch.dtype) -> str:
        assert home.layout is not None
        if dtype == home.layout.dtype:
            return home.name
        name = f"{home.name}_{str(dtype).removeprefix('torch.')}"
        if name not in self._variables[home]:
            self._variables[home].append(name)
            count = home.layout.nbytes // ALIGNMENT * ALIGNMENT // home.layout.dtype.itemsize
            flat = home.name if home is self._arena else f"reinterpret_tensor({home.name}, ({count},), (1,), 0)"
            self.lines.append(f"{name} = {flat}.view({dtype})")
        return name

    def _source(self, value: Any) -> str:
        if isinstance(value, Operand):
            return self._tensor(value)
        if isinstance(value, Address):
            at = self._located(value)
            return self._address(at.buffer) + (f" + {at.offset}" if at.offset else "")
        if isinstance(value, Stream):
            return f"stream{value.device_index}"
        if type(value) in (list, tuple):
            items = "".join(f"{self._source(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if type(value) in _LITERALS:
            return repr(value)
        if isinstance(value, Constant):
            return self._constant(value.value)
        if isinstance(value, _OBJECTS):
            return self._constant(value)
        raise Unplannable(f"the wrapper passes a {type(value).__name__}")

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = value
        return name
