"""A node pack for the benchmark's servers: the times of whole prompts, the OpenVINO peer and the matmul peak."""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import execution
import nodes
import torch
from aiohttp import web
from comfy.model_management import get_torch_device
from comfy_execution.utils import get_executing_context
from server import PromptServer
from torch._decomp import get_decompositions

_OPENVINO_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16"}
_PEAK_SIZES = {"cpu": 2048, "cuda": 8192}
# By prompt id, then "prompt" or "run".
_seconds: defaultdict[str, dict[str, float]] = defaultdict(dict)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _time_method(owner: type, name: str, label: str, prompt_id: Callable[..., str]) -> None:
    """`prompt_id` is given the method's positional arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def timed(*arguments: Any, **keywords: Any) -> Any:
        started = _now()
        result = method(*arguments, **keywords)
        _seconds[prompt_id(*arguments)][label] = _now() - started
        return result

    setattr(owner, name, timed)


_time_method(execution.PromptExecutor, "execute", "prompt", lambda executor, prompt, prompt_id, *_: prompt_id)
for _node in (nodes.KSampler, nodes.VAEDecode):
    _time_method(_node, _node.FUNCTION, "run", lambda *_: get_executing_context().prompt_id)


@PromptServer.instance.routes.get("/benchmark/seconds/{prompt_id}")
async def _get_seconds(request: web.Request) -> web.Response:
    return web.json_response(_seconds[request.match_info["prompt_id"]])


class _WholeModel(torch.nn.Module):
    """The diffusion model as a function of its tensor arguments alone."""

    def __init__(self, model: torch.nn.Module, names: list[str], others: dict[str, Any]) -> None:
        super().__init__()
        self.model, self._names, self._others = model, names, others

    def forward(self, x: torch.Tensor, timestep: torch.Tensor, *tensors: torch.Tensor) -> Any:
        keywords = {**self._others, **dict(zip(self._names, tensors, strict=True)), "transformer_options": {}}
        return type(self.model).forward(self.model, x, timestep, **keywords)


def _convert(whole: _WholeModel, inputs: list[torch.Tensor]) -> Callable[[list[torch.Tensor]], torch.Tensor]:
    import openvino

    dtype = inputs[0].dtype
    whole.requires_grad_(False)
    with torch.inference_mode(False), torch.no_grad():
        exported = torch.export.export(whole, tuple(tensor.clone() for tensor in inputs), strict=False)
        # OpenVINO cannot convert this op.
        exported = exported.run_decompositions(get_decompositions([torch.ops.aten.addcmul]))
        converted = openvino.convert_model(exported)
    # numpy has no bf16, so the model's ends are fp32.
    ends = openvino.preprocess.PrePostProcessor(converted)
    for index in range(len(inputs)):
        ends.input(index).tensor().set_element_type(openvino.Type.f32)
    ends.output(0).tensor().set_element_type(openvino.Type.f32)
    model = ends.build()
    model.reshape({index: list(tensor.shape) for index, tensor in enumerate(inputs)})
    hints = {"INFERENCE_PRECISION_HINT": _OPENVINO_TYPES[dtype], "PERFORMANCE_HINT": "LATENCY"}
    compiled = openvino.Core().compile_model(model, "CPU", hints)
    return lambda tensors: torch.from_numpy(compiled([tensor.float().numpy() for tensor in tensors])[0]).to(dtype)


class OpenVINO:
    """The whole model with its weights baked in, converted once for each size."""

    CATEGORY = "benchmark"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model: Any) -> tuple[Any]:
        network, programs = model.model.diffusion_model, {}

        def forward(x: torch.Tensor, timestep: torch.Tensor, **keywords: Any) -> torch.Tensor:
            names = [name for name, value in keywords.items() if torch.is_tensor(value)]
            inputs = [x, timestep, *(keywords.pop(name) for name in names)]
            if x.shape not in programs:
                programs[x.shape] = _convert(_WholeModel(network, names, keywords), inputs)
            return programs[x.shape](inputs)

        patched = model.clone()
        patched.add_object_patch("diffusion_model.forward", forward)
        return (patched,)


def _matmul_peak(dtype: torch.dtype) -> float:
    """The best FLOP/s that torch's libraries reach on one large square product."""
    device = get_torch_device()
    if device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        dtype = torch.float32  # the only arithmetic that it has
    size = _PEAK_SIZES.get(device.type, 4096)
    a, b, out = (torch.randn(size, size, device=device).to(dtype) for _ in range(3))
    ways: list[Callable[[], torch.Tensor]] = [lambda: torch.mm(a, b, out=out)]
    if device.type == "cpu":
        ways.append(lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))
    best = math.inf
    for way in ways * 6:
        started = time.perf_counter()
        way()[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


@PromptServer.instance.routes.get("/benchmark/peak/{dtype}")
async def _peak(request: web.Request) -> web.Response:
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[request.match_info["dtype"]]
    return web.json_response(_matmul_peak(dtype))


NODE_CLASS_MAPPINGS = {"BenchmarkOpenVINO": OpenVINO}
