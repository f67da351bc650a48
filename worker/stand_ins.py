"""What a trace sees in place of ComfyUI's attention, weight paging and custom kernels."""

import contextlib
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..backends.attention import attention, opaque_attention
from ..contract import Uncompilable
from ..contract.code import ATTENTION, STOCK

_ATTENTION_KEYWORDS = {"scale", "low_precision_attention"}
# Quantised kernels are left out: their twins would not multiply in low precision.
_KITCHEN_KERNELS = re.compile(r"(apply_rope|rms_rope|adaln|rms_adaln)\w*")


class StandIns:
    """Replaces attention with Kiln's op, and ComfyUI's weight paging with a plain cast."""

    def __init__(self, opaque: bool = False) -> None:
        self._attention_op_is_opaque = opaque
        self.casts: dict[torch.nn.Module, set[torch.dtype | None]] = {}
        """The dtypes in which each layer asked for its weights."""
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
            **_kitchen_twins(),
            **_sliced_attention_twin(),
            id(model_management.get_free_memory): _refused_in_export(model_management.get_free_memory),
            id(optimized_attention): self._attention_through(optimized_attention),
            id(ops.cast_bias_weight): self._cast,
            id(ops.uncast_bias_weight): _nothing,
            id(ops.run_every_op): _nothing,
        }
        self.marks = {id(stand_in): STOCK for stand_in in by_original.values()}
        self.marks[id(by_original[id(optimized_attention)])] = ATTENTION
        places = [
            (vars(module), name, value)
            for module_name, module in list(sys.modules.items())
            if module_name.startswith("comfy.") or module_name == "comfy_kitchen"
            for name, value in vars(module).items()
            if id(value) in by_original and name != optimized_attention.__name__
        ]
        for namespace, name, value in places:
            namespace[name] = by_original[id(value)]
        try:
            yield
        finally:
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
        self.casts.setdefault(layer, set()).update([dtype] if layer.bias is None else [dtype, bias_dtype])
        weight, bias = _in_dtype(layer.weight, dtype), _in_dtype(layer.bias, bias_dtype)
        return (weight, bias, None) if offloadable else (weight, bias)

    def _attention_through(self, chosen: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def stand_in(
            q: Any,
            k: Any,
            v: Any,
            heads: int,
            mask: torch.Tensor | None = None,
            attn_precision: torch.dtype | None = None,
            skip_reshape: bool = False,
            skip_output_reshape: bool = False,
            transformer_options: dict[str, Any] | None = None,
            **extra: Any,
        ) -> Any:
            if unknown := [name for name, value in extra.items() if name not in _ATTENTION_KEYWORDS and value]:
                raise Uncompilable(f"its attention takes {unknown[0]}, which Kiln does not know")
            if not isinstance(q, torch.Tensor):
                q, k, v = q.take(), k.take(), v.take()
            if not torch.compiler.is_exporting():
                with _unobserved():
                    return chosen(q, k, v, heads, mask, attn_precision, skip_reshape, skip_output_reshape, **extra)
            if not skip_reshape:
                # Some blocks leave their heads split.
                q, k, v = (tensor.flatten(2) for tensor in (q, k, v))
            upcast = attn_precision == torch.float32
            if self._attention_op_is_opaque:
                layout = (skip_reshape, skip_output_reshape)
                switches = (extra.get("low_precision_attention", True), transformer_options is not None)
                return opaque_attention(q, k, v, heads, mask, extra.get("scale"), upcast, *layout, *switches)
            if not skip_reshape:
                q, k, v = (tensor.unflatten(-1, (heads, -1)).transpose(1, 2) for tensor in (q, k, v))
            result = attention(q, k, v, mask, extra.get("scale"), upcast)
            return result.transpose(1, 2) if skip_output_reshape else result.flatten(2)

        return stand_in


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
            with _unobserved():
                return sliced(q, k, v)
        result: torch.Tensor = attention(q[:, None], k.mT[:, None], v.mT[:, None], None, None, False)
        return result.flatten(2).mT

    return {id(sliced): stand_in}


def _kitchen_twins() -> dict[int, Callable[..., Any]]:
    """comfy_kitchen's kernels in plain torch, which every compiler can read and fuse."""
    if (kitchen := sys.modules.get("comfy_kitchen")) is None:
        return {}
    plain = vars(importlib.import_module("comfy_kitchen.backends.eager"))
    return {
        id(kernel): _in_place(plain[name[:-1]]) if name.endswith("_") else plain[name]
        for name, kernel in vars(kitchen).items()
        if _KITCHEN_KERNELS.fullmatch(name) and name.removesuffix("_") in plain
    }


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    """The library's own in-place twins look at addresses, which a trace has none of."""

    def overwrite(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            return args[0].copy_(result)
        return tuple(target.copy_(value) for target, value in zip(args, result, strict=False))

    return overwrite


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """An artifact serves whichever attention kernel the user chose, so that kernel's code is no guard."""
    observer = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(observer)


def _in_dtype(tensor: torch.Tensor | None, dtype: torch.dtype | None) -> torch.Tensor | None:
    return tensor if tensor is None or dtype in (None, tensor.dtype) else tensor.to(dtype)


def _nothing(*_: object) -> None:
    return None
