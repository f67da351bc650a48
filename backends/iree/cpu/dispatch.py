"""Wraps a kernel as an IREE executable, with a function that the graph can call on torch's tensor types."""

import textwrap
from collections.abc import Callable, Sequence

import torch

from .writer import Buffer, Expression, Index, Writer, product

Kernel = Callable[..., tuple[Index, ...]]
"""Takes a Writer, the result and the operands. Writes one workgroup's work, and returns the number of workgroups."""

_MEMREF = "memref<?xf32, strided<[1], offset: ?>>"
_ELEMENTS = {torch.float32: "f32", torch.bfloat16: "bf16"}


def _sizes(tensor: torch.Tensor) -> list[str]:
    return [str(size) if isinstance(size, int) else "?" for size in tensor.shape]


def _builtin_type(tensor: torch.Tensor) -> str:
    return f"tensor<{'x'.join(_sizes(tensor))}x{_ELEMENTS[tensor.dtype]}>"


def _torch_type(tensor: torch.Tensor) -> str:
    return f"!torch.vtensor<[{','.join(_sizes(tensor))}],{_ELEMENTS[tensor.dtype]}>"


def define(name: str, kernel: Kernel, tensors: Sequence[torch.Tensor]) -> str:
    """The function `name` takes `tensors`: one with the shape of the result, and then the operands."""
    host, device = Writer(), Writer()
    buffers, shaped_types = [], []
    sizes: list[str] = []
    for number, tensor in enumerate(tensors):
        value, builtin = f"%tensor{number}", _builtin_type(tensor)
        host.lines.append(f"{value} = torch_c.to_builtin_tensor %torch{number} : {_torch_type(tensor)} -> {builtin}")
        symbolic = {axis: f"%size{number}_{axis}" for axis, size in enumerate(_sizes(tensor)) if size == "?"}
        for axis, size in symbolic.items():
            host.lines.append(f"{size} = tensor.dim {value}, {host.index(axis)} : {builtin}")
        sizes += symbolic.values()
        shaped_types.append(f"{builtin}{{{', '.join(symbolic.values())}}}" if symbolic else builtin)
        shape = tuple(
            Expression(symbolic[axis]) if axis in symbolic else size for axis, size in enumerate(tensor.shape)
        )
        if holds_pairs := tensor.dtype == torch.bfloat16:
            shape = (*shape[:-1], shape[-1] // 2)
        span = f"%binding{number}[{device.index(0)}] : !stream.binding -> {_MEMREF}{{{device.index(product(shape))}}}"
        buffers.append(Buffer(device.value(f"stream.binding.subspan {span}"), _MEMREF, shape, holds_pairs))

    grid = ", ".join(map(host.index, kernel(device, *buffers)))
    operands = range(1, len(tensors))
    result = host.value(
        f"flow.dispatch @{name}_kernel::@{name}[{grid}]({', '.join([*(f'%tensor{n}' for n in operands), *sizes])})"
        f" : ({', '.join([*shaped_types[1:], *['index'] * len(sizes)])}) -> {shaped_types[0]}"
    )
    returned = _torch_type(tensors[0])
    result = host.value(f"torch_c.from_builtin_tensor {result} : {_builtin_type(tensors[0])} -> {returned}")
    bindings = [f"%binding{number}: !stream.binding" for number in range(len(tensors))]
    device_parameters = ", ".join([*bindings[1:], *(f"{size}: index" for size in sizes), bindings[0]])
    host_parameters = ", ".join(f"%torch{number}: {_torch_type(tensor)}" for number, tensor in enumerate(tensors))
    return f"""
stream.executable private @{name}_kernel {{
  stream.executable.export public @{name} workgroups(%x: index, %y: index, %z: index) -> (index, index, index) {{
    stream.return %x, %y, %z : index, index, index
  }}
  builtin.module {{
    func.func @{name}({device_parameters})
        attributes {{translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>}} {{
{_indented(device, 6)}
      return
    }}
  }}
}}
func.func private @{name}({host_parameters}) -> {returned} {{
{_indented(host, 2)}
  return {result} : {returned}
}}
"""


def _indented(code: Writer, spaces: int) -> str:
    return textwrap.indent("\n".join(code.lines), " " * spaces)
