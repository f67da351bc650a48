"""Attaches Kiln to a VAE. Each decode or encode is a run of one step."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from ..blocks.block import Block
from ..dispatch.run import Run
from ..engine import engine
from ..options import NodeOptions
from .mixin import mix_in


def _sizes(*arguments: Any) -> tuple[Any, ...]:
    """Of the picture or latent, and of the tiles."""
    return tuple(value if isinstance(value, int) else getattr(value, "shape", None) for value in arguments)


class _CompiledVAE:
    """Mixed into the VAE's own class, so that copies made by later nodes stay compiled."""

    first_stage_model: Any
    kiln_choices: NodeOptions
    kiln_blocks: dict[Any, Block]
    _kiln_is_running = False

    def _through_kiln(self, name: str, *args: Any, **kwargs: Any) -> Any:
        method: Callable[[], Any] = partial(getattr(super(), name), *args, **kwargs)
        if self._kiln_is_running or self.first_stage_model is None:
            return method()
        run = Run(engine(), self.kiln_choices, self.first_stage_model, kept_blocks=self.kiln_blocks)
        self._kiln_is_running = True
        try:
            return run.run_step(method, (type(self.first_stage_model).__name__, name, _sizes(*args, *kwargs.values())))
        finally:
            self._kiln_is_running = False
            run.finish()

    def decode(self, *args: Any, **kwargs: Any) -> Any:
        return self._through_kiln("decode", *args, **kwargs)

    def decode_tiled(self, *args: Any, **kwargs: Any) -> Any:
        return self._through_kiln("decode_tiled", *args, **kwargs)

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        return self._through_kiln("encode", *args, **kwargs)

    def encode_tiled(self, *args: Any, **kwargs: Any) -> Any:
        return self._through_kiln("encode_tiled", *args, **kwargs)


def wrap_vae(vae: Any, choices: NodeOptions) -> Any:
    if engine().settings.mode == "off":
        return vae
    compiled = mix_in(_CompiledVAE, copy.copy(vae), choices)
    compiled.kiln_blocks = {}
    return compiled
