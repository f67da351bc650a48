"""Puts Kiln's Triton kernels in the place of `kiln::int8_linear`, and writes the functions that launch them."""

import functools
import importlib
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...ops.int8 import int8_linear, quantise_rows

_POINTERS = {
    torch.int8: "*i8",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
}
_FEW_ROWS = 16
_TILES = {False: (128, 128, 64), True: (_FEW_ROWS, 64, 128)}
"""Rows, columns and depth, by whether the rows are few. Three stages of either fit in 48 kB of shared memory."""
_RUN = 1024
_OLDEST_CARD = (8, 0)


def _result_like(rows: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    return rows.new_empty((rows.shape[0], weight.shape[0]), dtype=rest[-2])


def _define(name: str, middle: str) -> Any:
    """Like the CPU's ops, it has no implementation."""
    # The pack can be imported twice in one process, under ComfyUI's name for it and under its own.
    if not hasattr(torch.ops.kiln, name):
        schema = f"(Tensor rows, Tensor weight, Tensor scales, Tensor? bias, {middle}, ScalarType dtype, str function)"
        torch.library.define(f"kiln::{name}", f"{schema} -> Tensor", tags=(torch.Tag.needs_contiguous_strides,))
        torch.library.register_fake(f"kiln::{name}", _result_like)
    return getattr(torch.ops.kiln, name).default


_product, _fastest = _define("int8_product", "Tensor row_scales"), _define("int8_fastest", "int group")


def _linear(
    input: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    group: int,
    *,
    function: str,
) -> torch.Tensor:
    """Without a rotation, Inductor quantises the rows in the kernel that makes them."""
    rows = input.reshape(-1, input.shape[-1])
    if group:
        result = _fastest(rows, weight, scales, bias, group, input.dtype, function)
    else:
        rows, row_scales = quantise_rows(rows)
        result = _product(rows, weight, scales, bias, row_scales, input.dtype, function)
    shaped: torch.Tensor = result.reshape(*input.shape[:-1], weight.shape[0])
    return shaped


@dataclass(frozen=True)
class _Layer:
    outputs: int
    width: int
    group: int
    dtype: torch.dtype
    bias_dtype: torch.dtype | None
    has_one_scale: bool
    has_few_rows: bool


@dataclass
class Int8Kernels:
    device: torch.device
    _layers: dict[_Layer, str] = field(default_factory=dict)
    _launches: dict[str, str] = field(default_factory=dict)
    binaries: list[dict[str, Any]] = field(default_factory=list)

    def rewrite(self, module: GraphModule) -> None:
        for node in module.graph.find_nodes(op="call_function", target=int8_linear):
            layer = _describe(node)
            if {
                layer.dtype,
                layer.bias_dtype or layer.dtype,
            } <= _POINTERS.keys() and self._capability() >= _OLDEST_CARD:
                form = functools.partial(_linear, function=self._layers.setdefault(layer, f"int8_{len(self._layers)}"))
                node.target = functools.update_wrapper(form, _linear)
        module.recompile()

    def build(self, folder: Path) -> str:
        """Writes the binaries, and returns the source of the functions."""
        if not self._layers:
            return ""
        functions = [self._function(layer, name, folder) for layer, name in self._layers.items()]
        # Calls by name, since a launch plan follows only the wrapper's own globals.
        choice = "".join(
            f"    if function == {name!r}:\n        return {name}(rows, weight, scales, bias, row_scales)\n"
            for name in self._layers.values()
        )
        product = "def kiln_int8_product(rows, weight, scales, bias, row_scales, dtype, function):\n"
        return "\n".join([*functions, product + choice])

    def _capability(self) -> tuple[int, int]:
        card = torch.cuda.get_device_properties(self.device)
        return card.major, card.minor

    def _function(self, layer: _Layer, name: str, folder: Path) -> str:
        tile_rows, tile_columns, depth = _TILES[layer.has_few_rows]
        lines = [f"def {name}(rows, weight, scales, bias, row_scales=None):", "count = rows.shape[0]"]
        lines.append(f"stream = get_raw_stream({self.device.index or 0})")
        if layer.group:
            lines.append(
                f"source, rows = rows, empty_strided_cuda((count, {layer.width}), ({layer.width}, 1), torch.int8)"
            )
            lines.append("row_scales = empty_strided_cuda((count,), (1,), torch.float32)")
            types = {"source": layer.dtype, "rows": torch.int8, "scales": torch.float32}
            constants = {"WIDTH": layer.width, "GROUP": layer.group, "RUN": _RUN}
            launch = self._launch("rotate_and_quantise", types, constants, folder)
            lines.append(launch.format(grid="count", arguments=_addresses("source", "rows", "row_scales")))
        lines.append(f"out = empty_strided_cuda((count, {layer.outputs}), ({layer.outputs}, 1), {layer.dtype})")
        types = {
            "rows": torch.int8,
            "row_scales": torch.float32,
            "weight": torch.int8,
            "scales": torch.float32,
            "bias": layer.bias_dtype or torch.float32,
            "out": layer.dtype,
        }
        constants = {
            "OUTPUTS": layer.outputs,
            "WIDTH": layer.width,
            "SCALE_STEP": int(not layer.has_one_scale),
            "HAS_BIAS": layer.bias_dtype is not None,
            "TILE_ROWS": tile_rows,
            "TILE_COLUMNS": tile_columns,
            "DEPTH": depth,
        }
        tensors = _addresses("rows", "row_scales", "weight", "scales", "bias" if layer.bias_dtype else "scales", "out")
        grid = f"-(count // -{tile_rows}) * {math.ceil(layer.outputs / tile_columns)}"
        lines.append(self._launch("product", types, constants, folder).format(grid=grid, arguments=f"{tensors}, count"))
        return "\n    ".join([*lines, "return out\n"])

    def _launch(self, kernel: str, types: dict[str, torch.dtype], constants: dict[str, int], folder: Path) -> str:
        """The line that launches it, with its grid and arguments still to be filled in."""
        if (key := repr((kernel, types, constants))) not in self._launches:
            compiled = self._compile(kernel, types, constants)
            label, about = f"{kernel}_{len(self.binaries)}", compiled.metadata
            (folder / f"{label}.cubin").write_bytes(compiled.asm["cubin"])
            self.binaries.append(
                {"name": label, "symbol": kernel, "file": f"{label}.cubin", "shared_bytes": about.shared}
            )
            # Triton appends pointers to scratch memory, which these kernels do not use.
            scratch = hasattr(about, "global_scratch_size") + hasattr(about, "profile_scratch_size")
            kinds = "O" * len(types) + "i" * (kernel == "product") + "O" * scratch
            self._launches[key] = (
                f"launch_on_gpu(gpu_functions[{label!r}], {{grid}}, 1, 1, {about.num_warps}, {about.shared}, "
                f"{kinds!r}, ({{arguments}}{', None' * scratch}), stream)"
            )
        return self._launches[key]

    def _compile(self, kernel: str, types: dict[str, torch.dtype], constants: dict[str, int]) -> Any:
        import triton
        from triton.backends.compiler import GPUTarget

        function = getattr(importlib.import_module(".int8_triton", __package__), kernel)
        kinds = {name: _POINTERS[dtype] for name, dtype in types.items()} | dict.fromkeys(constants, "constexpr")
        signature = {name: kinds.get(name, "i32") for name in function.arg_names}
        # The source of a rotation may be a slice of a buffer, and so not aligned.
        aligned = [at for at, name in enumerate(types) if name in ("rows", "weight", "out")]
        source = triton.compiler.ASTSource(
            function, signature, constants, {(at,): [["tt.divisibility", 16]] for at in aligned}
        )
        major, minor = self._capability()
        return triton.compile(
            source, target=GPUTarget("cuda", 10 * major + minor, 32), options={"num_warps": 4, "num_stages": 3}
        )


def _addresses(*names: str) -> str:
    return ", ".join(f"{name}.data_ptr()" for name in names)


def _describe(node: Node) -> _Layer:
    arguments: Any = torch.fx.node.map_arg(node.args, lambda source: source.meta["val"])
    input, weight, scales, bias, group = arguments
    count = math.prod(input.shape[:-1])
    has_few_rows = isinstance(count, int) and count <= _FEW_ROWS
    bias_dtype = None if bias is None else bias.dtype
    return _Layer(weight.shape[0], weight.shape[1], group, input.dtype, bias_dtype, scales.numel() == 1, has_few_rows)
