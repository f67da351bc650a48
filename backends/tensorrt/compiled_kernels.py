"""Keeps the kernels that TensorRT for RTX compiles when it loads an engine.

The trial in the worker compiles them first, so the server, and the next one, find them there.
"""

import hashlib
from typing import Any

import torch

from ..kept_files import KEPT_FILES
from .library import trt

_KIND = "kernels"


class CompiledKernels:
    def __init__(self, config: Any, engine: bytes, device: torch.device) -> None:
        """Gives the runtime's `config` what was kept. TensorRT itself refuses kernels from an unsuitable driver."""
        # By default each new size would start a compiler in the server, and swap in kernels that no trial has seen.
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.NONE
        self._is_kept = False
        self._valid_for = f"{hashlib.sha256(engine).hexdigest()} on {torch.cuda.get_device_name(device)}"
        self._cache = config.create_runtime_cache()
        kept = KEPT_FILES.read(_KIND, self._valid_for)
        self._kept_bytes = len(kept) if kept and self._cache.deserialize(kept) else 0
        config.set_runtime_cache(self._cache)

    def keep_once(self) -> None:
        """Call it after the engine has run, when all its kernels exist."""
        if not self._is_kept and len(content := bytes(self._cache.serialize())) != self._kept_bytes:
            KEPT_FILES.write(_KIND, self._valid_for, content)
        self._is_kept = True
