"""The sizes and types of tensors, and a quick check that they are the same as before."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch

Layout = tuple[torch.Size, torch.dtype]

layout_of = attrgetter("shape", "dtype")


def tensor_guards(tensors: Sequence[torch.Tensor]) -> Any:
    """Its `check` compares the types, devices, sizes and strides of many tensors in one call. It keeps none alive."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
