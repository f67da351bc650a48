"""Calls Kiln's C++ kernels on tensors. Each method has the signature of the op of its name in `ops.py`."""

import ctypes
import math
from collections.abc import Sequence
from pathlib import Path

import torch

from ...ops.attention import broadcastable_mask
from ...ops.gguf_blocks import BLOCKS
from ...ops.packed_linear import FP8_FORMATS
from ..library import pack_words, step_runner
from ..pool import POOL

NAMESPACE = "kiln_cpu"
"""Of the ops in a graph, and the name by which a wrapper knows its `Kernels`."""

STORAGE_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)
"""What a plain weight may be stored in."""
_TYPES = (*(FP8_FORMATS.get(dtype, dtype) for dtype in STORAGE_TYPES), torch.int8, *BLOCKS)
"""With the packings of bytes, in the order of `Type` in rows.h."""

COMPUTE_TYPES = STORAGE_TYPES[:3]

LONGEST_STRIDE = 32

_FEWEST_WINOGRAD_INPUTS = 16
"""With fewer channels, the transforms cost more than the products that they save."""


def _data(tensor: torch.Tensor | None, packing: str = "") -> tuple[int, int]:
    if tensor is None:
        return 0, 0
    kind = packing if tensor.dtype == torch.uint8 else FP8_FORMATS.get(tensor.dtype, tensor.dtype)
    return tensor.data_ptr(), _TYPES.index(kind)


def _layer_data(*tensors: torch.Tensor | None, packing: str = "") -> list[int]:
    if not all(tensor is None or tensor.is_contiguous() for tensor in tensors):
        raise ValueError("Kiln's CPU kernels take contiguous tensors")
    return [field for tensor in tensors for field in _data(tensor, packing)]


def _heads_data(tensor: torch.Tensor | None) -> tuple[int, ...]:
    """A dimension of one is broadcast."""
    if tensor is None:
        return (0,) * 5
    return (*_data(tensor), *(0 if tensor.shape[index] == 1 else tensor.stride(index) for index in range(3)))


def _with_dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def convolved_size(
    image: torch.Tensor, weight: torch.Tensor, stride: Sequence[int], padding: Sequence[int]
) -> tuple[int, ...]:
    """`stride` and `padding` are those of the last two axes. A video's frames have a stride of 1 and no padding."""
    sides = ((image.shape[i] + 2 * padding[i] - weight.shape[i]) // stride[i] + 1 for i in (-2, -1))
    frames = [image.shape[2] - weight.shape[2] + 1] if len(weight.shape) == 5 else []
    return (image.shape[0], weight.shape[0], *frames, *sides)


def suits_winograd(weight: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> bool:
    """`weight` is its shape."""
    is_plain = (*weight[-2:], *stride) == (3, 3, 1, 1) and max(padding) <= 1
    return is_plain and math.prod(weight[1:-2]) >= _FEWEST_WINOGRAD_INPUTS


class Kernels:
    """A launch plan traces these methods with stand-ins for tensors, and overrides `_empty` and `_run`."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library.resolve()))
        for name in ("kiln_linear", "kiln_int8_linear", "kiln_convolution", "kiln_winograd", "kiln_attention"):
            kernel = getattr(self._library, name)
            kernel.argtypes = (ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64)
            kernel.restype = ctypes.c_int64
        self.run_steps = step_runner(self._library)

    def linear(self, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self._linear("kiln_linear", rows, weight, None, bias)

    def packed_linear(
        self,
        rows: torch.Tensor,
        weight: torch.Tensor,
        scale: torch.Tensor | None,
        bias: torch.Tensor | None,
        packing: str,
    ) -> torch.Tensor:
        return self._linear("kiln_linear", rows, weight, scale, bias, packing)

    def int8_linear(
        self, rows: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, group: int
    ) -> torch.Tensor:
        return self._linear("kiln_int8_linear", rows, weight, scales, bias, group=group)

    def convolution(
        self,
        image: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
    ) -> torch.Tensor:
        out = self._empty(convolved_size(image, weight, stride, padding), image.dtype)
        frames, depth = (out.shape[2], weight.shape[2]) if len(weight.shape) == 5 else (1, 1)
        sizes = image.shape[0] * frames, image.shape[1] * depth, *image.shape[-2:], out.shape[1], *out.shape[-2:]
        geometry = (*weight.shape[-2:], *stride, *padding, frames, depth)
        name = "kiln_winograd" if suits_winograd(weight.shape, stride, padding) else "kiln_convolution"
        self._fill(name, out, *_layer_data(out, image, weight, bias), *sizes, *geometry)
        return out

    def attention(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float | None,
        upcast: bool,
    ) -> torch.Tensor:
        q, k, v = map(_with_dense_rows, (q, k, v))
        batch, heads, queries, width = q.shape
        out = self._empty((batch, queries, heads, v.shape[3]), q.dtype)
        if mask is not None:
            mask = broadcastable_mask(_with_dense_rows(mask))
        tensors = (field for tensor in (q, k, v, mask) for field in _heads_data(tensor))
        sizes = (batch, heads, queries, k.shape[2], width, v.shape[3])
        self._fill(
            "kiln_attention", out, *_data(out), *tensors, *sizes, upcast, width**-0.5 if scale is None else scale
        )
        return out

    def _linear(
        self,
        name: str,
        rows: torch.Tensor,
        weight: torch.Tensor,
        scales: torch.Tensor | None,
        bias: torch.Tensor | None,
        packing: str = "",
        group: int = 0,
    ) -> torch.Tensor:
        out = self._empty((*rows.shape[:-1], weight.shape[0]), rows.dtype)
        tensors = _layer_data(out, rows, weight, bias, scales, packing=packing)
        sizes = math.prod(rows.shape[:-1]), weight.shape[0], rows.shape[-1]
        self._fill(name, out, *tensors, *sizes, 0 if scales is None else math.prod(scales.shape), group)
        return out

    def _fill(self, name: str, out: torch.Tensor, *fields: int | float) -> None:
        """`fields` are those of the kernel's struct, in order."""
        if 0 not in out.shape:
            self._run(name, *fields)

    def _empty(self, size: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return POOL.empty(size, dtype)

    def _run(self, name: str, *fields: int | float) -> None:
        workspace = self._empty((self._workspace_floats(name, fields),), torch.float32)
        getattr(self._library, name)(pack_words(fields), workspace.data_ptr(), torch.get_num_threads())

    def _workspace_floats(self, name: str, fields: Sequence[int | float]) -> int:
        return int(getattr(self._library, name)(pack_words(fields), None, torch.get_num_threads()))
