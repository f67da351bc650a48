"""Attaches Kiln to a model patcher, through ComfyUI's own wrappers."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from comfy.model_patcher import create_model_options_clone
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

from ... import backends
from .. import host
from ..dispatch import foreign_code
from ..dispatch.run import Run
from ..engine import engine
from ..failure import KilnError
from ..options import NodeOptions
from .attachment import Attachment
from .controlnet import finish_open_runs

_KEY = "kiln"
_CORE_COMPILE = "torch.compile"
_WITHIN_A_STEP = (WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)
_runs: ContextVar[dict[Any, Run] | None] = ContextVar("kiln_runs", default=None)
"""By diffusion model, since a guider may sample with several."""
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


def sample_by_default(sample: Callable[..., Any], guider: Any, /, *args: Any, **kwargs: Any) -> Any:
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
    """A kernel that another node has chosen stays."""
    if (override := host.int8_attention()) is not None:
        options.setdefault(host.OVERRIDE, override)
        return
    cause = (
        "8-bit attention needs an NVIDIA card, and a ComfyUI whose comfy-kitchen has it or the package sageattention"
    )
    if node.on_failure == "error":
        raise KilnError(f"Kiln: {cause}.")
    logging.getLogger("kiln").warning("Kiln: attention stays in the model's precision: %s.", cause)


class _Sampling(Attachment):
    def sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if self.node.is_off:
            return executor(*args, **kwargs)
        patcher = executor.class_obj.model_patcher
        model = patcher.get_model_object("diffusion_model")
        runs = {model: engine().start_run("Model", self.node, model, kept_blocks=self.blocks, kept_steps=self.steps)}
        configs = runs[model].dispatch.planner.configs(patcher.load_device)
        workspace = max(
            backends.backend(each.name).workspace_bytes(each.device) * bool(each.recipes) for each in configs
        )
        token = _runs.set(runs)
        try:
            with host.reserving_memory(workspace):
                return executor(*args, **kwargs)
        finally:
            _runs.reset(token)
            finish_open_runs()
            for run in runs.values():
                run.finish()

    def apply(
        self,
        executor: Any,
        x: Any,
        t: Any,
        c_concat: Any = None,
        c_crossattn: Any = None,
        control: Any = None,
        transformer_options: Any = None,
        **kwargs: Any,
    ) -> Any:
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

        aside, wrappers = None, options.get("wrappers", {})
        if _CORE_COMPILE in wrappers.get(WrappersMP.APPLY_MODEL, {}):
            aside = "TorchCompileModel compiles this model, so Kiln stands aside"
        # That node may have put its compiled module in the model's place already.
        model = next(iter(runs)) if aside else executor.class_obj.diffusion_model
        if model not in runs:
            runs[model] = engine().start_run("Model", self.node, model, may_unload=False)
        workload = (type(model).__name__, x.shape, getattr(c_crossattn, "shape", None))
        is_wrapped = any(key != _KEY for kind in _WITHIN_A_STEP for key in wrappers.get(kind, ()))
        is_repeatable = not (is_wrapped or foreign_code.is_in_options(options))
        keeps_weights = not getattr(getattr(executor.class_obj, "current_patcher", None), "hook_patches", True)
        return runs[model].run_step(
            model, step, workload, is_repeatable=is_repeatable, aside=aside, keeps_weights=keeps_weights
        )
