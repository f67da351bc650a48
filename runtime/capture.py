"""Takes the weights from a layer of a class that Kiln does not know, such as a quantised one.

The layer is called on a probe. If all it does is to hand that probe to torch's own function and return the result,
then it is an ordinary layer with an unusual way to its weights, and the tensors that it passed are those weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..contract import Uncompilable
from ..contract.values import PLAIN_TENSORS
from . import host

_FUNCTIONS = {
    "Linear": "linear",
    "Conv1d": "conv1d",
    "Conv2d": "conv2d",
    "Conv3d": "conv3d",
    "LayerNorm": "layer_norm",
    "GroupNorm": "group_norm",
    "RMSNorm": "rms_norm",
}
_HARMLESS = {"__get__", "numel", "dim", "size"}
# Some layers scale whichever is smaller, weight or input. The probe takes no memory.
_PROBE_SHAPE = (1 << 12, 1 << 12, 1 << 12)


class _NotOrdinary(BaseException):
    """Not an `Exception`, which ComfyUI's fp8 layer would catch."""


def layer_kind(module: nn.Module) -> str | None:
    """The name of the torch layer that this module claims to be."""
    if module._modules or not isinstance(getattr(module, "weight", None), torch.Tensor):
        return None
    if kind := next((name for name in _FUNCTIONS if isinstance(module, getattr(nn, name))), None):
        return kind
    return "Linear" if hasattr(module, "in_features") and hasattr(module, "out_features") else None


class _Capture(TorchFunctionMode):
    def __init__(self, layer: nn.Module, function_name: str, probe: torch.Tensor) -> None:
        super().__init__()
        self._layer, self._function_name, self._probe = layer, function_name, probe
        self.result = probe.new_empty(0)
        self.weights: list[torch.Tensor] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        given = [*args, *(kwargs or {}).values()]
        name = getattr(func, "__name__", "")
        if name in _HARMLESS or not any(value is self._probe or value is self.result for value in given):
            return func(*args, **(kwargs or {}))
        if name != self._function_name or given[0] is not self._probe or self.weights is not None:
            raise _NotOrdinary
        self.weights = [self._kept(value) for value in given[1:] if isinstance(value, torch.Tensor)]
        return self.result

    def _kept(self, weight: torch.Tensor) -> torch.Tensor:
        weight = host.dequantised(self._layer, weight)
        if type(weight) not in PLAIN_TENSORS or weight.dtype != self._probe.dtype:
            raise _NotOrdinary
        # A layer gives an offloaded weight's buffer back before it returns.
        return weight if self._layer.weight.device == weight.device else weight.clone()


def capture_weights(layer: nn.Module, kind: str, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """The weight, then the bias if there is one."""
    probe = torch.empty((), dtype=dtype, device=device).expand(_PROBE_SHAPE)
    capture = _Capture(layer, _FUNCTIONS[kind], probe)
    try:
        with capture:
            returned = type(layer).forward(layer, probe)
    except (_NotOrdinary, Exception) as error:
        if isinstance(error, host.Interrupt):
            raise
        returned = None
    if returned is not capture.result or capture.weights is None or len(capture.weights) != len(weight_names(layer)):
        raise Uncompilable(f"its layer {type(layer).__name__} has its own way to multiply, such as in low precision")
    return capture.weights


def weight_names(layer: nn.Module) -> list[str]:
    return [name for name in ("weight", "bias") if getattr(layer, name, None) is not None]
