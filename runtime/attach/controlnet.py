"""Attaches Kiln to a ControlNet. Its run lasts from ComfyUI's first call until its clean-up after sampling."""

import logging
from functools import partial
from typing import TYPE_CHECKING, Any

from ..dispatch.run import Run
from ..engine import engine
from ..failure import KilnError
from ..options import NodeOptions
from .mixin import mix_in

if TYPE_CHECKING:
    from comfy.controlnet import ControlNet as _Base
else:
    _Base = object


class _CompiledControlNet(_Base):
    kiln_choices: NodeOptions
    _kiln_run: Run | None = None

    def copy(self) -> Any:
        """Every node that applies a ControlNet copies it, into a class that the copy method names itself."""
        return mix_in(_CompiledControlNet, super().copy(), self.kiln_choices)

    def get_control(self, *args: Any, **kwargs: Any) -> Any:
        if self._kiln_run is None:
            # No blocks are kept between runs: a Control-LoRA drops its whole model after each, to free the VRAM.
            self._kiln_run = Run(engine(), self.kiln_choices, self.control_model, may_unload=False)
        return self._kiln_run.run_step(partial(super().get_control, *args, **kwargs))

    def cleanup(self) -> None:
        run, self._kiln_run = self._kiln_run, None
        if run is not None:
            run.finish()
        super().cleanup()


def wrap_controlnet(control: Any, choices: NodeOptions) -> Any:
    from comfy.controlnet import ControlNet

    if engine().settings.mode == "off":
        return control
    if isinstance(control, ControlNet):
        return mix_in(_CompiledControlNet, control.copy(), choices)
    reason = f"Kiln: a {type(control).__name__} is not a ControlNet that Kiln can compile."
    if choices.on_failure == "error":
        raise KilnError(reason)
    logging.getLogger("kiln").warning("%s It runs uncompiled.", reason)
    return control
