"""A block's weights, taken anew for each call as ComfyUI's own layers would take them."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from ..contract import Uncompilable
from ..contract.values import PLAIN_TENSORS
from . import host
from .capture import capture_weights

Layout = tuple[torch.Size, torch.dtype]

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_traits = attrgetter("shape", "dtype", "device", "__class__")


class Weights:
    """Filled by `Block`, in the order in which the worker's skeleton expects them."""

    def __init__(self) -> None:
        self._places: list[tuple[dict[str, Any], str]] = []
        self._layers: dict[nn.Module, dict[str, int]] = {}
        """ComfyUI's layers, with the positions of their weight and bias."""
        self._foreign: dict[nn.Module, tuple[str, range]] = {}
        self._captured: dict[tuple[torch.dtype, torch.device], dict[int, Layout] | str] = {}
        self._last: tuple[object, tuple[Layout, ...]] = (None, ())
        self.layers_cast = False
        """Whether the last layout has ComfyUI's layers casting and patching their weights outside the artifact."""

    def add(self, module: nn.Module, table: dict[str, Any], name: str) -> None:
        if name in ("weight", "bias") and hasattr(module, "weight_function"):
            self._layers.setdefault(module, {})[name] = len(self._places)
        self._places.append((table, name))

    def add_foreign(self, layer: nn.Module, kind: str, names: list[str]) -> None:
        self._foreign[layer] = (kind, range(len(self._places), len(self._places) + len(names)))
        self._places += [(layer._parameters if name in layer._parameters else vars(layer), name) for name in names]

    def layout(self, dtype: torch.dtype, device: torch.device) -> tuple[Layout, ...]:
        """What `take` would give now, without moving or patching anything. The same object while nothing changes."""
        patched = any(layer.weight_function or layer.bias_function for layer in self._layers)
        state = (dtype, device, patched, [_traits(table[name]) for table, name in self._places])
        if state != self._last[0]:
            self._last = (state, self._work_out_layout(dtype, device, patched))
        return self._last[1]

    def take(self, dtype: torch.dtype, device: torch.device, after_use: list[Callable[[], None]]) -> list[torch.Tensor]:
        """The tensors of the last layout. The caller runs `after_use` when it is done with them, even on an error."""
        tensors = [table[name] for table, name in self._places]
        if not (self.layers_cast or self._foreign):
            return tensors
        for layer, (kind, positions) in self._foreign.items():
            tensors[positions.start : positions.stop] = capture_weights(layer, kind, dtype, device)
        for layer, places in self._layers.items() if self.layers_cast else ():
            borrowed, give_back = host.borrow_weights(layer, dtype, device)
            if give_back is not None:
                after_use.append(give_back)
            for name, position in places.items():
                tensors[position] = borrowed[name == "bias"]
        tensors = [tensor.to(device) for tensor in tensors]
        if tuple((tensor.shape, tensor.dtype) for tensor in tensors) != self._last[1]:
            raise Uncompilable("a patch changes the shape or type of a weight")
        return tensors

    def _work_out_layout(self, dtype: torch.dtype, device: torch.device, patched: bool) -> tuple[Layout, ...]:
        captured = self._captured_layouts(dtype, device)
        stored = [table[name] for table, name in self._places]
        own = [tensor for position, tensor in enumerate(stored) if position not in captured]
        for tensor in own:
            if type(tensor) not in PLAIN_TENSORS:
                raise Uncompilable(f"its weights are of the unknown type {type(tensor).__name__}")
        self.layers_cast = (
            patched
            or any(map(host.is_paged, self._layers))
            or any(tensor.device != device for tensor in own)
            or (any(tensor.dtype in _FP8 for tensor in own) and not host.compiles_fp8(device))
        )
        cast = {position for places in self._layers.values() for position in places.values() if self.layers_cast}
        return tuple(
            captured.get(position) or (tensor.shape, dtype if position in cast else tensor.dtype)
            for position, tensor in enumerate(stored)
        )

    def _captured_layouts(self, dtype: torch.dtype, device: torch.device) -> dict[int, Layout]:
        """A packed weight tells its true shape only when unpacked, so that is done once for each sampler run."""
        if (dtype, device) not in self._captured:
            try:
                self._captured[dtype, device] = {
                    position: (tensor.shape, tensor.dtype)
                    for layer, (kind, positions) in self._foreign.items()
                    for position, tensor in zip(
                        positions, capture_weights(layer, kind, dtype, device, examines=True), strict=True
                    )
                }
            except Uncompilable as reason:
                self._captured[dtype, device] = str(reason)
        if isinstance(found := self._captured[dtype, device], str):
            raise Uncompilable(found)
        return found
