"""Keeps the kernels that TensorRT for RTX compiles when it loads an engine, and later for each new size.

The trial in the worker compiles them first, so the server, and the next one, find them there.
"""

import hashlib
from typing import Any

import torch

from ..kept_files import KEPT_FILES

_KIND = "kernels"


class CompiledKernels:
    def __init__(self, config: Any, engine: bytes, device: torch.device) -> None:
        """Gives the runtime's `config` what was kept. TensorRT itself refuses kernels from an unsuitable driver."""
        self._valid_for = f"{hashlib.sha256(engine).hexdigest()} on {torch.cuda.get_device_name(device)}"
        self._cache = config.create_runtime_cache()
        kept = KEPT_FILES.read(_KIND, self._valid_for)
        self._kept_bytes = len(kept) if kept and self._cache.deserialize(kept) else 0
        config.set_runtime_cache(self._cache)

    def keep(self) -> None:
        content = bytes(self._cache.serialize())
        if len(content) != self._kept_bytes:
            KEPT_FILES.write(_KIND, self._valid_for, content)
            self._kept_bytes = len(content)
