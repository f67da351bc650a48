"""Draws a layout's tensors and writes them as safetensors, one at a time, so a large model takes little memory."""

import json
import math
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .layers import Layout, RandomTensor

# The format's name for each dtype, and its size in bytes.
DTYPES = {"fp32": ("F32", 4), "fp16": ("F16", 2), "bf16": ("BF16", 2)}
# What may stand in a model's dtype. The last is GGUF's Q4_K, which only HarnessGgufLoader loads.
PACKINGS = ("scaledfp8", "int8", "convrot", "q4k")


def write_safetensors(
    path: Path, layout: Layout, seed: str, dtype: str, metadata: Mapping[str, str] | None = None
) -> None:
    """The file appears whole or not at all, since several test runs may share the folder."""
    header = _header(layout, dtype, metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for name, tensor in layout.items():
                file.write(_encode(draw(tensor, f"{seed}/{name}"), dtype))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _header(layout: Layout, dtype: str, metadata: Mapping[str, str] | None) -> bytes:
    format_name, item_size = DTYPES[dtype]
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    start = 0
    for name, tensor in layout.items():
        end = start + math.prod(tensor.shape) * item_size
        entries[name] = {"dtype": format_name, "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries).encode()
    return text + b" " * (-len(text) % 8)


def draw(tensor: RandomTensor, seed: str) -> NDArray[np.float32]:
    # Uniform values are several times faster to draw than normal ones, and only the variance matters.
    values = np.random.default_rng(zlib.crc32(seed.encode())).random(math.prod(tensor.shape), dtype=np.float32)
    span = tensor.deviation * math.sqrt(12)
    values *= span
    values += tensor.mean - span / 2
    return values


def _encode(values: NDArray[np.float32], dtype: str) -> bytes:
    if dtype == "bf16":
        # NumPy has no bfloat16, which is the upper half of a float32.
        return values.view(np.uint16)[1::2].tobytes()
    return values.astype(np.float16 if dtype == "fp16" else np.float32, copy=False).tobytes()
