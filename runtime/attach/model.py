"""Attaches Kiln to a model patcher, through ComfyUI's own wrappers."""

from contextvars import ContextVar
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import nn

from ... import backends
from .. import host
from ..blocks.block import Block
from ..dispatch.run import Run
from ..engine import engine
from ..options import NodeOptions

_KEY = "kiln"
_CORE_COMPILE = "torch.compile"
_runs: ContextVar[dict[Any, Run] | None] = ContextVar("kiln_runs", default=None)
"""By diffusion model, since a guider may sample with several."""


def wrap_model(patcher: Any, choices: NodeOptions) -> Any:
    """A clone that samples through Kiln. Of two Kiln nodes in a chain, the later one counts."""
    if engine().settings.mode == "off":
        return patcher
    clone, sampling = unwrapped(patcher), _Sampling(choices)
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _KEY, sampling.sample)
    clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, _KEY, sampling.apply)
    return clone


def unwrapped(patcher: Any) -> Any:
    """A clone that samples without Kiln."""
    clone = patcher.clone()
    for kind in (WrappersMP.OUTER_SAMPLE, WrappersMP.APPLY_MODEL):
        clone.remove_wrappers_with_key(kind, _KEY)
    return clone


class _Sampling:
    def __init__(self, choices: NodeOptions) -> None:
        self._choices = choices
        # They refer to the model, so they live with the patcher that holds it anyway.
        self._blocks: dict[nn.Module, Block] = {}

    def sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        patcher = executor.class_obj.model_patcher
        model = patcher.get_model_object("diffusion_model")
        runs = {model: Run(engine(), self._choices, model, kept_blocks=self._blocks)}
        offers = runs[model].router.offers(patcher.load_device)
        workspace = max(
            backends.backend(offer.name).workspace_bytes(offer.device) * bool(offer.recipes) for offer in offers
        )
        token = _runs.set(runs)
        try:
            with host.reserving_memory(workspace):
                return executor(*args, **kwargs)
        finally:
            _runs.reset(token)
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

        aside = None
        if _CORE_COMPILE in options.get("wrappers", {}).get(WrappersMP.APPLY_MODEL, {}):
            aside = "TorchCompileModel compiles this model, so Kiln stands aside"
        # That node may have put its compiled module in the model's place already.
        model = next(iter(runs)) if aside else executor.class_obj.diffusion_model
        if model not in runs:
            runs[model] = Run(engine(), self._choices, model, may_unload=False)
        workload = (type(model).__name__, x.shape, getattr(c_crossattn, "shape", None))
        return runs[model].run_step(step, workload, aside=aside)
