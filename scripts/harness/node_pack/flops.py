"""Counts the FLOPs of the matrix products, convolutions and attention that torch runs outside Kiln's artifacts."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from aiohttp import web
from comfy_execution.utils import get_executing_context
from server import PromptServer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, sdpa_flop_count

# Prompt id, then sampler node id, then one count for each call of the model.
_flops: defaultdict[str, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))


class _Counter(TorchDispatchMode):
    """torch's FlopCounterMode hooks every module, which makes Kiln stand aside."""

    flops = 0

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_inside_artifact():
            return func(*args, **kwargs)
        if func.overloadpacket is torch.ops.aten.scaled_dot_product_attention:
            self.flops += sdpa_flop_count(*(tensor.shape for tensor in args[:3]))
            return func(*args, **kwargs)
        if (formula := flop_registry.get(func.overloadpacket)) is None:
            with self:
                result = func.decompose(*args, **kwargs)
            return func(*args, **kwargs) if result is NotImplemented else result
        result = func(*args, **kwargs)
        self.flops += formula(*args, **kwargs, out_val=result)
        return result


def _is_inside_artifact() -> bool:
    """A backend's program may call torch's kernels too, and so does the comparison, whose result is not used."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_kilns = frame.f_globals["__name__"].endswith(".runtime.dispatch.execution")
        if is_kilns and frame.f_code.co_name in ("execute", "run_reference"):
            return True
        frame = frame.f_back
    return False


class CountFlops:
    CATEGORY = "harness"
    FUNCTION = "attach"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    def attach(self, model: Any) -> tuple[Any]:
        counted = model.clone()
        counted.set_model_unet_function_wrapper(_apply_counting)
        return (counted,)


def _apply_counting(apply_model: Any, call: dict[str, Any]) -> Any:
    with _Counter() as counter:  # type: ignore[no-untyped-call]
        result = apply_model(call["input"], call["timestep"], **call["c"])
    context = get_executing_context()
    _flops[context.prompt_id][context.node_id].append(counter.flops)
    return result


def install_flops_route() -> None:
    PromptServer.instance.routes.get("/harness/flops/{prompt_id}")(_get_flops)


async def _get_flops(request: web.Request) -> web.Response:
    return web.json_response(_flops.get(request.match_info["prompt_id"], {}))
