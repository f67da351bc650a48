"""A node pack for the benchmark's servers: the times of whole prompts, the peers and the matmul peak."""

import math
import time
import types
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import execution
import torch
from aiohttp import web
from comfy.comfy_types import IO
from comfy.model_management import get_torch_device
from server import PromptServer
from torch._decomp import get_decompositions
from torch.utils._pytree import tree_leaves, tree_map_only

_OPENVINO_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16"}
_PEAK_SIZES = {"cpu": 2048, "cuda": 8192}
_TIMED_NODES = ("main_sampler", "main_vae", "main_use")
# By prompt id, then "prompt" or "run".
_seconds: defaultdict[str, dict[str, float]] = defaultdict(dict)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


_execute, _run_node = execution.PromptExecutor.execute, execution.get_output_data


def _timed_execute(executor: Any, prompt: Any, prompt_id: str, *arguments: Any, **keywords: Any) -> None:
    started = _now()
    _execute(executor, prompt, prompt_id, *arguments, **keywords)
    _seconds[prompt_id]["prompt"] = _now() - started


async def _timed_node(prompt_id: str, node_id: str, *arguments: Any, **keywords: Any) -> Any:
    started = _now()
    result = await _run_node(prompt_id, node_id, *arguments, **keywords)
    if node_id in _TIMED_NODES:
        _seconds[prompt_id]["run"] = _now() - started
    return result


execution.PromptExecutor.execute, execution.get_output_data = _timed_execute, _timed_node


@PromptServer.instance.routes.get("/benchmark/seconds/{prompt_id}")
async def _get_seconds(request: web.Request) -> web.Response:
    return web.json_response(_seconds[request.match_info["prompt_id"]])


class _OfTensors(torch.nn.Module):
    """One call of a network's method, as a function from its tensor arguments to its tensor results."""

    def __init__(self, network: torch.nn.Module, method: Callable[..., Any], call: tuple[Any, Any]) -> None:
        super().__init__()
        self.network, self._method, self._call = network, method, call
        # An export puts a module's own attributes back as they were.
        self._latest = types.SimpleNamespace()

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = _with_tensors(self._call, tensors)
        result = self._method(*args, **kwargs)
        self._latest.result = result
        return _tensors(result)

    def result_from(self, tensors: Iterable[torch.Tensor]) -> Any:
        return _with_tensors(self._latest.result, tensors)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]


def _with_tensors(value: Any, tensors: Iterable[torch.Tensor]) -> Any:
    supply = iter(tensors)
    return tree_map_only(torch.Tensor, lambda old: next(supply).to(old.dtype), value)


def _convert(whole: _OfTensors, inputs: list[torch.Tensor]) -> Callable[[list[torch.Tensor]], Any]:
    import openvino

    dtype = next(tensor.dtype for tensor in inputs if tensor.is_floating_point())
    whole.requires_grad_(False)
    with torch.inference_mode(False), torch.no_grad():
        exported = torch.export.export(whole, tuple(tensor.clone() for tensor in inputs), strict=False)
        # OpenVINO cannot convert these ops. Both ways to upsample are equal for whole factors.
        aten = torch.ops.aten
        nearest: dict[Any, Any] = {aten._upsample_nearest_exact2d.vec: aten.upsample_nearest2d.vec}
        exported = exported.run_decompositions({**get_decompositions([aten.addcmul]), **nearest})
        converted = openvino.convert_model(exported)
    # numpy has no bf16, so the model's ends are fp32.
    ends = openvino.preprocess.PrePostProcessor(converted)
    for index in range(len(inputs)):
        ends.input(index).tensor().set_element_type(openvino.Type.f32)
    for index in range(len(converted.outputs)):
        ends.output(index).tensor().set_element_type(openvino.Type.f32)
    model = ends.build()
    model.reshape({index: list(tensor.shape) for index, tensor in enumerate(inputs)})
    hints = {"INFERENCE_PRECISION_HINT": _OPENVINO_TYPES[dtype], "PERFORMANCE_HINT": "LATENCY"}
    compiled = openvino.Core().compile_model(model, "CPU", hints)
    return lambda tensors: whole.result_from(
        map(torch.from_numpy, compiled([tensor.float().numpy() for tensor in tensors]).values())
    )


def _through_openvino(network: torch.nn.Module, method: Callable[..., Any]) -> Callable[..., Any]:
    """The whole method with its weights baked in, converted once for each size."""
    programs = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        if "transformer_options" in kwargs:
            kwargs["transformer_options"] = {}
        inputs = _tensors((args, kwargs))
        if (sizes := tuple(tensor.shape for tensor in inputs)) not in programs:
            programs[sizes] = _convert(_OfTensors(network, method, (args, kwargs)), inputs)
        return programs[sizes](inputs)

    return call


class _ModelPatch:
    CATEGORY = "benchmark"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}


class OpenVINO(_ModelPatch):
    def patch(self, model: Any) -> tuple[Any]:
        network, patched = model.model.diffusion_model, model.clone()
        patched.add_object_patch("diffusion_model.forward", _through_openvino(network, network.forward))
        return (patched,)


class Wrapper(_ModelPatch):
    """It changes nothing, and keeps Kiln from replaying whole steps, as any pack's wrapper does."""

    def patch(self, model: Any) -> tuple[Any]:
        patched = model.clone()
        patched.add_wrapper("diffusion_model", lambda executor, *args, **kwargs: executor(*args, **kwargs))
        return (patched,)


class Peer:
    """torch.compile or OpenVINO, where core has no node. It changes the model, so it needs a server of its own."""

    CATEGORY = "benchmark"
    FUNCTION = "patch"
    RETURN_TYPES = (IO.ANY,)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": cls.RETURN_TYPES, "peer": (["core", "openvino"],)}}

    def patch(self, model: Any, peer: str) -> tuple[Any]:
        name = "forward"
        if hasattr(model, "first_stage_model"):
            network, name = model.first_stage_model, "decode"
            # Dynamo would unroll the loop over a video's chunks.
            if peer == "core" and hasattr(network, "decoder"):
                network, name = network.decoder, "forward"
        elif hasattr(model, "cond_stage_model"):
            network = model.cond_stage_model.clip_l.transformer
        else:
            network = getattr(model, "control_model", None) or model.model
        method = getattr(network, name)
        setattr(network, name, torch.compile(method) if peer == "core" else _through_openvino(network, method))
        return (model,)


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


NODE_CLASS_MAPPINGS = {"BenchmarkOpenVINO": OpenVINO, "BenchmarkPeer": Peer, "BenchmarkWrapper": Wrapper}
