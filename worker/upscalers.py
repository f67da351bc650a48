"""What it takes to export the blocks of spandrel's upscalers, and of SeedVR2."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..contract.packs import SPAN_SCRATCH

_SWINIR = "spandrel.architectures.SwinIR.__arch.SwinIR"
_SPAN = "spandrel.architectures.SPAN.__arch.span"
_SLOPE = 0.05


class _FilledSlices(TorchFunctionMode):
    """An export takes the number in `mask[:, rows] = 3` for a constant tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__setitem__ and isinstance(args[2], (int, float)):
            tensor, index, number = args
            if isinstance(index, tuple) and all(isinstance(each, slice) for each in index):
                return tensor[index].fill_(number)
        return func(*args, **kwargs or {})


def _split_into_windows(image: torch.Tensor, side: int) -> torch.Tensor:
    """torch cannot see that the real code's view divides evenly, and would carry divisions into every index."""
    windows = image.unfold(1, side, side).unfold(2, side, side).movedim(3, -1)
    return windows.contiguous().view(-1, side, side, image.shape[-1])


def _joined_windows(windows: torch.Tensor, side: int, height: int, width: int) -> torch.Tensor:
    """The real code works out the batch in floats, which torch takes half a minute to reason about."""
    channels = windows.shape[-1]
    grid = windows.view(-1, height // side, width // side, side, side, channels)
    return grid.transpose(2, 3).contiguous().flatten(3, 4).flatten(1, 2)


@contextlib.contextmanager
def masks_in_graph(block: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Blocks with shifted windows draw a mask on the host in each call. Their artifacts draw it on the device."""
    if not (type(block).__module__.startswith("spandrel") and torch.compiler.is_exporting()):
        yield
        return
    with device, _FilledSlices(), contextlib.ExitStack() as stack:
        if swin := sys.modules.get(_SWINIR):
            stack.enter_context(
                mock.patch.multiple(swin, window_partition=_split_into_windows, window_reverse=_joined_windows)
            )
        yield


def set_seedvr_limit() -> None:
    """Loading its VAE sets a variable that the blocks read, and the worker builds only the block."""
    if seedvr := sys.modules.get("comfy.ldm.seedvr.vae"):
        seedvr.set_norm_limit(seedvr.BYTEDANCE_VAE_NORM_MEM_GIB)


def span_layer() -> Any:
    """The class that folds four convolutions into one at each call, through `.data`. None if no block has it."""
    return getattr(sys.modules.get(_SPAN), "Conv3XC", None)


def exportable(forward: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Outside the export the real code runs, so that it is guarded, and so that the trial compares with it."""

    @functools.wraps(forward)
    def stand_in(layer: Any, x: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_exporting() and not layer.training:
            result = functional.conv2d(x, *_folded(layer), stride=layer.eval_conv.stride, padding=1)
            return functional.leaky_relu(result, _SLOPE) if layer.has_relu else result
        try:
            return forward(layer, x)
        finally:
            for name in SPAN_SCRATCH:
                vars(layer).pop(name, None)

    return stand_in


def _folded(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    widen, mix, narrow = layer.conv
    last = narrow.weight.flatten(1)
    mixed = (last @ mix.weight.flatten(1)).unflatten(1, mix.weight.shape[1:])
    weight = (mixed.movedim(1, -1) @ widen.weight.flatten(1)).movedim(-1, 1)
    bias = (mixed.sum((2, 3)) * widen.bias).sum(1) + (last * mix.bias).sum(1) + narrow.bias
    return weight + functional.pad(layer.sk.weight, (1, 1, 1, 1)), bias + layer.sk.bias
