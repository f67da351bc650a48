"""A linear layer that multiplies in a way of its own, such as in fp8, as an op that calls the layer itself."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar

import torch

from ...contract import Uncompilable

Layer = Callable[[torch.Tensor], torch.Tensor]

CALL_LAYERS: ContextVar[Sequence[Layer]] = ContextVar("opaque_layers", default=())
"""Those of the region call under way, in the order in which its skeleton numbers them."""


def call_layer(input: torch.Tensor, number: int, out_features: int) -> torch.Tensor:
    result = CALL_LAYERS.get()[number](input)
    # The compiler reads the result as raw memory of the promised layout.
    if (type(result), result.dtype, result.shape) != (torch.Tensor, input.dtype, (*input.shape[:-1], out_features)):
        raise Uncompilable("one of its layers gives a result of another type or shape than a linear layer would")
    return result.contiguous()


def _result_like(input: torch.Tensor, number: int, out_features: int) -> torch.Tensor:
    return input.new_empty((*input.shape[:-1], out_features))


# The pack can be imported twice in one process, under ComfyUI's name for it and under its own.
if not hasattr(torch.ops.kiln, "opaque_linear"):
    torch.library.define(
        "kiln::opaque_linear",
        "(Tensor input, int number, int out_features) -> Tensor",
        tags=(torch.Tag.needs_contiguous_strides,),
    )
    torch.library.impl("kiln::opaque_linear", "CompositeExplicitAutograd", call_layer)
    torch.library.register_fake("kiln::opaque_linear", _result_like)

opaque_linear = torch.ops.kiln.opaque_linear.default
