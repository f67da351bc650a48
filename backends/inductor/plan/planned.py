"""Keeps a wrapper's plans, one for each set of sizes."""

import logging
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from importlib.abc import SourceLoader
from typing import Any

import torch

from ..library import kernel_error
from .convolutions import convolve_into, plan_convolutions, uses_cudnn
from .trace import trace
from .writer import GPU_ALIGNMENT, write_plan

_MOST_PLANS = 64

Wrapper = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]

log = logging.getLogger("kiln")


class _PlanLoader(SourceLoader):
    """A plan is imported as its wrapper is, but has no file."""

    def __init__(self, source: str) -> None:
        self._source = source

    def get_filename(self, fullname: str) -> str:
        return "<launch plan>"

    def get_data(self, path: str) -> bytes:
        return self._source.encode()


def _aligned(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.clone() if tensor.data_ptr() % GPU_ALIGNMENT else tensor for tensor in inputs]


_guards: Any = torch._C._dynamo.guards
_HELPERS = {
    "aligned": _aligned,
    "convolve_into": convolve_into,
    "empty_unpooled": _guards._empty_strided_cpu,
    "getitem": operator.getitem,
    "kernel_error": kernel_error,
}


def planned(call: Wrapper, varying: Sequence[int], *, on_gpu: bool) -> Wrapper:
    """As `call`. `varying` has the places of the inputs whose sizes are symbolic.

    The first call at a size already runs its plan, so the plan is what the trial and the comparison with eager check.
    """
    plans: dict[Hashable, Wrapper] = {}
    # The one setting that a plan depends on. The workspaces of Kiln's CPU kernels grow with the threads.
    read_setting = torch._C._get_cudnn_enabled if on_gpu else torch.get_num_threads

    def unplanned(inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        return call(_aligned(inputs) if on_gpu else inputs)

    def first_call(key: Hashable, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        try:
            plan = _prepare(call, inputs, "empty_strided_cuda" if on_gpu else "empty_strided_cpu")
        except Exception as error:  # tracing has done nothing, and the wrapper raises again if the inputs are at fault
            log.debug("Kiln: a wrapper runs without a launch plan: %r", error)
            plan = unplanned
        outputs = plan(inputs)
        if len(plans) >= _MOST_PLANS:
            plans.pop(next(iter(plans)), None)
        plans[key] = plan
        return outputs

    def run(inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        key = (read_setting(), *[inputs[index].shape for index in varying])
        plan = plans.get(key)
        return first_call(key, inputs) if plan is None else plan(inputs)

    return run


def _prepare(call: Wrapper, inputs: list[torch.Tensor], allocator: str) -> Wrapper:
    traced = trace(call, inputs, allocator)
    if uses_cudnn(inputs[0]):
        plan_convolutions(traced)
    source, constants = write_plan(traced)
    module = types.ModuleType("kiln_launch_plan")
    vars(module).update({**call.__globals__, **_HELPERS, **constants, "__name__": module.__name__})
    _PlanLoader(source).exec_module(module)
    plan: Wrapper = module.plan
    return plan
