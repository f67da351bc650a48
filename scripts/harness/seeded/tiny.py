"""Declares a model far narrower than any published one, whose file states its class and arguments."""

from collections.abc import Mapping
from typing import Any

from .comfy_class import ComfyClass
from .model import SeededModel

# Two heads of the usual 128 channels. A square layer of this width has the fewest weights that Kiln compiles.
WIDTH = 256


def tiny(
    config: str,
    module: str,
    arguments: Mapping[str, Any],
    *,
    text: int = WIDTH,
    beside: Mapping[str, list[int]] | None = None,
    renamed: tuple[tuple[str, str], ...] = (),
    **sampling: Any,
) -> SeededModel:
    """`config` is a class of `comfy.supported_models`, `module` one below `comfy.ldm`, `text` the prompt's width."""
    architecture = ComfyClass(
        f"comfy.ldm.{module}", arguments, text, renamed=renamed, config=config, beside=beside or {}
    )
    return SeededModel(architecture, **{"dtype": "bf16", "tokens": 24, "cfg": 1.0, **sampling})
