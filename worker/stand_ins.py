"""What a trace sees in place of ComfyUI's attention, weight paging and custom kernels."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ..backends.ops.attention import attention
from ..contract import Uncompilable, packs
from ..contract.code import ATTENTION, STOCK, fingerprint
from .attention import AttentionStandIn
from .code_watch import unobserved
from .kitchen import kitchen_stand_ins
from .upscalers import exportable, span_layer
from .weight_stand_in import require_real, through_the_layer


class StandIns:
    """Replaces attention with Kiln's op, and ComfyUI's weight paging with a plain cast."""

    def __init__(
        self, opaque: bool = False, paths: Mapping[int, str] | None = None, modules: Iterable[torch.nn.Module] = ()
    ) -> None:
        """The first two are `AttentionStandIn`'s. `modules` may hold the attention function as an attribute."""
        self._modules = list(modules)
        self._attention_op_is_opaque, self._paths = opaque, paths or {}
        self.casts: defaultdict[torch.nn.Module, list[tuple[torch.dtype | None, ...]]] = defaultdict(list)
        """The dtypes in which each layer asked for its weight and bias, for each time that it asked."""
        self.marks: dict[int, str] = {}
        """The fingerprint of each installed stand-in, by its id."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        if "comfy.ops" not in sys.modules:
            yield
            return
        from comfy import model_management, ops
        from comfy.ldm.modules.attention import optimized_attention

        by_original: dict[int, Callable[..., Any]] = {
            **kitchen_stand_ins(),
            **_sliced_attention_twin(),
            id(model_management.get_free_memory): _refused_in_export(model_management.get_free_memory),
            id(optimized_attention): AttentionStandIn(
                optimized_attention, is_opaque=self._attention_op_is_opaque, paths=self._paths
            ),
            id(ops.cast_bias_weight): self._cast,
            id(ops.uncast_bias_weight): _nothing,
            id(ops.run_every_op): _nothing,
        }
        self.marks = {id(stand_in): STOCK for stand_in in by_original.values()}
        self.marks[id(by_original[id(optimized_attention)])] = ATTENTION
        if folding := getattr(ops, "linear_input_act", None):
            stand_in = by_original[id(folding)] = through_the_layer(folding)
            self.marks[id(stand_in)] = str(fingerprint(folding))
        owners = [
            each
            for name, each in list(sys.modules.items())
            if name.startswith(packs.MODEL_CODE) or name == "comfy_kitchen"
        ]
        places = [
            (vars(owner), name, value)
            for owner in (*owners, *self._modules)
            for name, value in vars(owner).items()
            if id(value) in by_original and name != optimized_attention.__name__
        ]
        for namespace, name, value in places:
            namespace[name] = by_original[id(value)]
        if (span := span_layer()) is not None:
            own_forward, span.forward = span.forward, exportable(span.forward)
            self.marks[id(span.forward)] = str(fingerprint(own_forward))
        try:
            yield
        finally:
            if span is not None:
                span.forward = own_forward
            for namespace, name, value in places:
                namespace[name] = value

    def _cast(
        self,
        layer: Any,
        input: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        bias_dtype: torch.dtype | None = None,
        offloadable: bool = False,
        **_: Any,
    ) -> tuple[Any, ...]:
        if input is not None:
            dtype = dtype or input.dtype
            bias_dtype = bias_dtype or dtype
        self.casts[layer].append((dtype, bias_dtype))
        # Read past the attribute, which is what the block's own code sees, and is a guard if it does.
        stored = layer._parameters.get("weight", vars(layer).get("weight"))
        require_real(stored)
        weight, bias = _in_dtype(stored, dtype), _in_dtype(layer.bias, bias_dtype)
        return (weight, bias, None) if offloadable else (weight, bias)


def _refused_in_export(get_free_memory: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting():
            raise Uncompilable("it splits its work by the memory that is free at that moment")
        return get_free_memory(*args, **kwargs)

    return stand_in


def _sliced_attention_twin() -> dict[int, Callable[..., Any]]:
    """The VAEs' attention of one head, which slices by free memory. Keys, values and the result have tokens last."""
    if (module := sys.modules.get("comfy.ldm.modules.diffusionmodules.model")) is None:
        return {}
    sliced: Callable[..., torch.Tensor] = module.slice_attention

    def stand_in(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        # On a GPU Kiln's op calls the kernel that was chosen for the sampler, and ComfyUI avoids that one here.
        if q.device.type != "cpu" or not torch.compiler.is_exporting():
            with unobserved():
                return sliced(q, k, v)
        result: torch.Tensor = attention(q[:, None], k.mT[:, None], v.mT[:, None], None, None, False)
        return result.flatten(2).mT

    return {id(sliced): stand_in}


def _in_dtype(tensor: torch.Tensor | None, dtype: torch.dtype | None) -> torch.Tensor | None:
    return tensor if tensor is None or dtype in (None, tensor.dtype) else tensor.to(dtype)


def _nothing(*_: object) -> None:
    return None
