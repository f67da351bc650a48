"""Attaches Kiln to a model patcher, through ComfyUI's own wrappers."""

import functools
import logging
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from comfy.model_patcher import create_model_options_clone
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key
from torch import nn

from ... import backends
from .. import host
from ..blocks.regions import runs_under_dynamo
from ..dispatch import foreign_code
from ..dispatch.run import Run
from ..engine import engine
from ..failure import KilnError
from ..options import NodeOptions
from ..shield import Original, shielded
from ..subjects import MODEL
from .attachment import Attachment
from .node_runs import finish_runs

_KEY = "kiln"
_CORE_COMPILE = "torch.compile"
_WITHIN_A_STEP = (WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)
_runs: ContextVar[dict[int, Run] | None] = ContextVar("kiln_runs", default=None)
"""By the id of their network, since a guider may sample with several."""
_by_default: "WeakKeyDictionary[Any, _Sampling]" = WeakKeyDictionary()


def wrap_model(patcher: Any, node: NodeOptions) -> Any:
    """A clone that samples through Kiln. Of two Kiln nodes in a chain, the later one counts."""
    if engine().settings.mode == "off":
        return patcher
    clone, sampling = _unwrapped(patcher), _Sampling(node)
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _KEY, sampling.sample)
    if node.is_off:
        return clone
    if node.options is not None and node.options.attention == "int8":
        _use_int8_attention(clone.model_options["transformer_options"], node)
    clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, _KEY, sampling.apply)
    return clone


def sample_by_default(sample: Original, guider: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In place of a guider's method. Only the guider's options change, and only meanwhile: the model stays as it is."""
    patcher, own_options = guider.model_patcher, guider.model_options
    if not engine().settings.applies_everywhere or patcher.get_wrappers(WrappersMP.OUTER_SAMPLE, _KEY):
        return sample(guider, *args, **kwargs)
    sampling = _by_default.setdefault(patcher.model, _Sampling(NodeOptions()))
    guider.model_options = create_model_options_clone(own_options)
    for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, sampling.sample), (WrappersMP.APPLY_MODEL, sampling.apply)):
        add_wrapper_with_key(kind, _KEY, wrapper, guider.model_options, is_model_options=True)
    try:
        return sample(guider, *args, **kwargs)
    finally:
        guider.model_options = own_options


def _unwrapped(patcher: Any) -> Any:
    clone = patcher.clone()
    for kind in (WrappersMP.OUTER_SAMPLE, WrappersMP.APPLY_MODEL):
        clone.remove_wrappers_with_key(kind, _KEY)
    options = clone.model_options["transformer_options"]
    if host.OVERRIDE in options and options[host.OVERRIDE] is host.int8_attention():
        del options[host.OVERRIDE]
    return clone


def _use_int8_attention(options: dict[str, Any], node: NodeOptions) -> None:
    """A kernel that another node has chosen stays. So do a checkpoint's own choices, which each step looks for."""
    if (override := host.int8_attention()) is not None:
        options.setdefault(host.OVERRIDE, override)
        return
    cause = (
        "8-bit attention needs an NVIDIA card, and a ComfyUI whose comfy-kitchen has it or the package sageattention"
    )
    if node.is_strict:
        raise KilnError(f"Kiln: {cause}.")
    logging.getLogger("kiln").warning("Kiln: attention stays in the model's precision: %s.", cause)


def _reason_to_leave_alone(network: Any, wrappers: dict[str, Any]) -> str | None:
    if _CORE_COMPILE in wrappers.get(WrappersMP.APPLY_MODEL, {}):
        return "TorchCompileModel compiles this model, so Kiln stands aside"
    if not isinstance(network, nn.Module):
        return "its network is no torch module, as with a prebuilt engine, so Kiln stands aside"
    if runs_under_dynamo(network):
        return "another node has compiled its network with torch.compile, so Kiln stands aside"
    return None


class _Sampling(Attachment):
    """Its `sample` and `apply` are ComfyUI's wrappers around a sampler run and around one step."""

    def sample(self, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        return shielded(self._sample, executor, *args, **kwargs)

    def apply(self, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        return shielded(self._apply, executor, *args, **kwargs)

    def _sample(self, executor: Original, /, *args: Any, **kwargs: Any) -> Any:
        if self.node.is_off:
            return executor(*args, **kwargs)
        executor.is_strict = self.node.is_strict
        finish_runs()
        patcher = executor.function.class_obj.model_patcher
        network = patcher.get_model_object("diffusion_model") if hasattr(patcher.model, "diffusion_model") else None
        run = engine().start_run(MODEL, self.node, network, kept_blocks=self.blocks, last_model=self.last_model)
        runs = {id(network): run}
        with ExitStack() as stack:
            stack.callback(_finish, runs)
            stack.callback(finish_runs)
            stack.callback(_runs.reset, _runs.set(runs))
            configs = [each for each in run.dispatch.planner.configs(patcher.load_device) if each.recipes]
            workspaces = (backends.backend(each.name).workspace_bytes(each.device) for each in configs)
            with host.reserving_memory(max(workspaces, default=0)):
                return executor(*args, **kwargs)

    def _apply(
        self,
        executor: Original,
        x: Any,
        t: Any,
        c_concat: Any = None,
        c_crossattn: Any = None,
        control: Any = None,
        transformer_options: Any = None,
        **kwargs: Any,
    ) -> Any:
        executor.is_strict = self.node.is_strict
        options = transformer_options or {}
        runs = _runs.get()
        # Outside a sampler run, inside another step, or on one of several GPUs' own threads.
        if runs is None or any(run.is_in_step for run in runs.values()):
            return executor(x, t, c_concat, c_crossattn, control, options, **kwargs)

        def step() -> Any:
            # The model pops its ControlNet residuals and counts its blocks in the options, and a redo needs both whole.
            residuals = control and {
                name: list(rows) if isinstance(rows, list) else rows for name, rows in control.items()
            }
            return executor(x, t, c_concat, c_crossattn, residuals, dict(options), **kwargs)

        model, wrappers = executor.function.class_obj, options.get("wrappers", {})
        network: Any = getattr(model, "diffusion_model", None)
        if aside := _reason_to_leave_alone(network, wrappers):
            return next(iter(runs.values())).stand_aside(step, aside)
        if host.OVERRIDE in options and options[host.OVERRIDE] is host.int8_attention():
            options = _keeping_own_attention(network, options)
        if id(network) not in runs:
            runs[id(network)] = engine().start_run(MODEL, self.node, network, may_unload=False)
        workload = (type(network).__name__, x.shape, getattr(c_crossattn, "shape", None))
        is_wrapped = any(key != _KEY for kind in _WITHIN_A_STEP for key in wrappers.get(kind, ()))
        is_repeatable = not (is_wrapped or foreign_code.is_in_options(options))
        keeps_weights = not getattr(getattr(model, "current_patcher", None), "hook_patches", True)
        return runs[id(network)].run_step(
            network, step, workload, is_repeatable=is_repeatable, keeps_weights=keeps_weights
        )


@functools.cache
def _say_once(text: str) -> None:
    logging.getLogger("kiln").warning("Kiln: %s.", text)


def _finish(runs: dict[int, Run]) -> None:
    for run in runs.values():
        run.finish()


def _keeping_own_attention(network: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    """ComfyUI lets any override win over a layer's own choice, which may compute something else, as sparse ones do."""
    if not host.has_own_attention(network):
        return options
    _say_once(f"{type(network).__name__} chooses the attention of its layers itself, so attention=int8 leaves it alone")
    return {name: value for name, value in options.items() if name != host.OVERRIDE}
