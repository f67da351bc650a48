"""Takes the weights from a layer of a class that Kiln does not know, such as a quantised one.

The layer is called on a probe. If all it does is to hand that probe to torch's own function and return the result,
then it is an ordinary layer with an unusual way to its weights, and the tensors that it passed are those weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ...contract import Uncompilable
from ...contract.values import PLAIN_TENSORS
from .. import host
from .layout import Layout, layout_of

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
_TAKE_TYPE_FROM_OTHER = {"to", "type_as"}
# Some layers scale whichever is smaller, weight or input. The probe takes no memory.
_PROBE_SHAPE = (1 << 12, 1 << 12, 1 << 12)

_examined: dict[tuple[object, ...], list[Layout]] = {}


class _NotOrdinary(BaseException):
    """Not an `Exception`, which ComfyUI's fp8 layer would catch."""


def layer_kind(module: nn.Module) -> str | None:
    """The name of the torch layer that this module claims to be."""
    if module._modules:
        return None
    if kind := next((name for name in _FUNCTIONS if isinstance(module, getattr(nn, name))), None):
        return kind
    return "Linear" if all(hasattr(module, name) for name in ("weight", "in_features", "out_features")) else None


def may_multiply_its_own_way(layer: nn.Module, kind: str) -> bool:
    """As ComfyUI's fast fp8 layer does. It hides its errors, so a trace could quietly take another way than eager."""
    cls, plain = type(layer), host.plain_layer_class(kind)
    own, usual = (getattr(owner, "forward_comfy_cast_weights", None) for owner in (cls, plain))
    return cls.__module__ == plain.__module__ and own is not usual


class _Capture(TorchFunctionMode):
    def __init__(self, layer: nn.Module, function_name: str, probe: torch.Tensor, examines: bool) -> None:
        super().__init__()
        self._examines = examines
        self._layer, self._function_name, self._probe = layer, function_name, probe
        self.result = probe.new_empty(1)
        self.weights: list[torch.Tensor] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        given = [*args, *(kwargs or {}).values()]
        name = getattr(func, "__name__", "")
        if name in _TAKE_TYPE_FROM_OTHER:
            given = given[:1]
        if name in _HARMLESS or not any(value is self._probe or value is self.result for value in given):
            return func(*args, **(kwargs or {}))
        if name != self._function_name or given[0] is not self._probe or self.weights is not None:
            raise _NotOrdinary
        self.weights = [self._kept(value) for value in given[1:] if isinstance(value, torch.Tensor)]
        return self.result

    def _kept(self, weight: torch.Tensor) -> torch.Tensor:
        if weight.dtype != self._probe.dtype:
            raise _NotOrdinary
        if not computes_as_plain(type(weight)):
            return self._unpacked(weight)
        weight = weight.as_subclass(torch.Tensor)
        # A layer gives an offloaded weight's buffer back before it returns.
        is_kept = self._layer.weight.device == weight.device or host.is_prefetched(self._layer)
        return weight if is_kept else weight.clone()

    def _unpacked(self, weight: torch.Tensor) -> torch.Tensor:
        """A quantised tensor chooses its own kernel, and only a trial tells whether that is the full-precision one."""
        unpacked = weight.dequantize()
        if self._function_name != "linear" or type(unpacked) not in PLAIN_TENSORS:
            raise _NotOrdinary
        if self._examines:
            sample = torch.linspace(-1, 1, 2 * weight.shape[1]).view(2, -1).to(unpacked)
            if not torch.equal(nn.functional.linear(sample, weight), nn.functional.linear(sample, unpacked)):
                raise _NotOrdinary
        return unpacked


def computes_as_plain(cls: type) -> bool:
    """A subclass that only carries notes, such as a file format's, does."""
    own = [base for base in cls.__mro__ if base not in (*torch.Tensor.__mro__, nn.Parameter)]
    return not any(hook in vars(base) for base in own for hook in ("__torch_function__", "__torch_dispatch__"))


def capture_weights(
    layer: nn.Module, kind: str, dtype: torch.dtype, device: torch.device, *, examines: bool = False
) -> list[torch.Tensor]:
    """The weight, then the bias, of those that it has. `examines` adds the checks that are needed only once."""
    probe = torch.empty((), dtype=dtype, device=device).expand(_PROBE_SHAPE)
    capture = _Capture(layer, _FUNCTIONS[kind], probe, examines)
    try:
        with capture:
            returned = type(layer).forward(layer, probe)
    except (_NotOrdinary, Exception) as error:
        if isinstance(error, host.Interrupt):
            raise
        returned = None
    is_passed_on = isinstance(returned, torch.Tensor) and returned.is_set_to(capture.result)
    if not is_passed_on or capture.weights is None or len(capture.weights) != len(weight_names(layer)):
        raise Uncompilable(f"its layer {type(layer).__name__} has its own way to multiply, such as in low precision")
    return capture.weights


def examine(layer: nn.Module, kind: str, dtype: torch.dtype, device: torch.device) -> list[Layout]:
    """The layouts of what `capture_weights` gives. A pack's packed weight is unpacked for it once, not in every run."""
    weight: Any = getattr(layer, "weight", None)
    key = None
    if weight is not None and type(weight) not in PLAIN_TENSORS and computes_as_plain(type(weight)):
        key = type(layer), dtype, device, weight.shape, weight.size(), weight.dtype, len(weight_names(layer))
    if key is not None and key in _examined:
        return _examined[key]
    # Patches come and go with offloading, and must not change what kind of layer this is.
    with host.sparing_streamed_weights([layer]), host.without_patches(layer):
        layouts: list[Layout] = list(map(layout_of, capture_weights(layer, kind, dtype, device, examines=True)))
    if key is not None:
        _examined[key] = layouts
    return layouts


def weight_names(layer: nn.Module) -> list[str]:
    return [name for name in ("weight", "bias") if getattr(layer, name, None) is not None]
