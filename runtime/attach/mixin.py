"""Attaches Kiln to objects for which ComfyUI has no wrappers, by giving them a subclass of their own class."""

from functools import cache
from typing import Any

from ..options import NodeOptions


@cache
def _mixed_class(mixin: type, cls: type) -> type:
    return cls if issubclass(cls, mixin) else type(cls.__name__, (mixin, cls), {})


def mix_in(mixin: type, target: Any, choices: NodeOptions) -> Any:
    """Changes `target`, so give it a copy."""
    target.__class__ = _mixed_class(mixin, target.__class__)
    target.kiln_choices = choices
    return target
