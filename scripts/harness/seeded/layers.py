"""Describes a checkpoint's tensors: their names, shapes and the distribution that each is drawn from."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class RandomTensor:
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0


Layout = dict[str, RandomTensor]


def linear(
    name: str, inputs: int, outputs: int, *, kernel: tuple[int, ...] = (), gain: float = 1.0, bias: bool = True
) -> Layout:
    """A layer that keeps its input's variance, times `gain` squared. None starts at zero, so each one matters."""
    deviation = gain / math.sqrt(inputs * math.prod(kernel))
    layout = {f"{name}.weight": RandomTensor((outputs, inputs, *kernel), deviation)}
    if bias:
        layout[f"{name}.bias"] = RandomTensor((outputs,), 0.05)
    return layout


def convolution(name: str, inputs: int, outputs: int, size: int, *, gain: float = 1.0) -> Layout:
    return linear(name, inputs, outputs, kernel=(size, size), gain=gain)


def norm(name: str, width: int) -> Layout:
    return {f"{name}.weight": RandomTensor((width,), 0.1, mean=1.0), f"{name}.bias": RandomTensor((width,), 0.05)}
