"""ComfyUI's layers: what it notes on them, and how they come by their weights."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import comfy.ops
import torch

from ...backends.ops.packed_linear import FP8_FORMATS
from ...contract.values import PLAIN_TENSORS
from .paging import is_patched_in_buffer

LOADER_ATTRIBUTES = frozenset(
    {
        "comfy_cast_weights",
        "prev_comfy_cast_weights",
        "comfy_force_cast_weights",
        "comfy_patched_weights",
        "comfy_need_lazy_init_bias",
        "weight_function",
        "bias_function",
        "seed_key",
        "_prefetch",
        "_v",
    }
)
"""What ComfyUI notes on a layer about where its weights are and how they are patched."""
_LOADER_PREFIXES = ("_v_", "_pin", "_comfy_graph")
_LOADER_SUFFIXES = ("_lowvram_function", "_comfy_model_dtype")


def is_loader_attribute(name: str) -> bool:
    return name in LOADER_ATTRIBUTES or name.startswith(_LOADER_PREFIXES) or name.endswith(_LOADER_SUFFIXES)


def equivalent_class(cls: type) -> type:
    """A `manual_cast` layer differs only in that it always casts, as every layer does in the worker.

    ComfyUI chooses it by the device, so what `kiln build` makes on a CPU would otherwise not be found on a card.
    """
    if cls is not getattr(comfy.ops.manual_cast, cls.__name__, None):
        return cls
    adds_nothing = [name for name in vars(cls) if not name.startswith("__")] == ["comfy_cast_weights"]
    base: type = cls.__bases__[0]
    return base if adds_nothing and "__call__" not in vars(cls) else cls


def plain_layer_class(name: str) -> type:
    found: type = getattr(comfy.ops.disable_weight_init, name)
    return found


def is_paged(layer: torch.nn.Module) -> bool:
    """Whether dynamic VRAM brings this layer's weights in for each call."""
    return "_v" in vars(layer)


def is_paged_in_fp8(layer: torch.nn.Module) -> bool:
    """Whether its pages hold plain fp8, of which it makes a wider copy for each call."""
    weight = getattr(layer, "weight", None)
    if not is_paged(layer) or type(weight) not in PLAIN_TENSORS or not isinstance(weight, torch.Tensor):
        return False
    return (getattr(layer, "weight_comfy_model_dtype", None) or weight.dtype) in FP8_FORMATS


@contextlib.contextmanager
def without_patches(layer: torch.nn.Module) -> Iterator[None]:
    """Hide the functions that ComfyUI applies to this layer's weights at each call."""
    own = vars(layer)
    patches = {name: own[name] for name in ("weight_function", "bias_function") if own.get(name)}
    own.update({name: [] for name in patches})
    try:
        yield
    finally:
        own.update(patches)


@contextlib.contextmanager
def sparing_streamed_weights(layers: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Let these layers be asked for their weights once, and leave no patch applied for whoever asks next.

    A prefetched layer that does not fit on the card keeps one buffer until its block ends, and ComfyUI patches that
    buffer in place at each request. So the request is given a copy.
    """
    spared = [(own, own["_prefetch"]) for own in map(vars, filter(is_patched_in_buffer, layers))]
    try:
        for own, record in spared:
            own["_prefetch"] = {key: each.clone() if torch.is_tensor(each) else each for key, each in record.items()}
        yield
    finally:
        for own, record in spared:
            own["_prefetch"] = record


def borrow_weights(
    layer: torch.nn.Module,
    dtype: torch.dtype,
    bias_dtype: torch.dtype,
    device: torch.device,
    *,
    is_on_own_stream: bool,
    **others: object,
) -> tuple[list[torch.Tensor | None], Callable[[], None] | None]:
    """Weight and bias as the layer itself would take them, and what to call once they have been used."""
    weight, bias, ticket = comfy.ops.cast_bias_weight(
        layer, dtype=dtype, device=device, bias_dtype=bias_dtype, offloadable=True, **others
    )

    def give_back() -> None:
        comfy.ops.uncast_bias_weight(layer, weight, bias, ticket)

    stream = ticket[0] if isinstance(ticket, tuple) else ticket
    if stream is None or (is_on_own_stream and not is_paged(layer)):
        # Paged weights stay pinned until they are given back.
        return [weight, bias], give_back
    # The next layer's weights may arrive in the same buffer.
    copies = [None if tensor is None else tensor.clone() for tensor in (weight, bias)]
    give_back()
    return copies, None
