"""Puts Kiln in place of a module's `forward` for one step. Patchers share modules, so nothing may stay behind."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from ..shield import shielded

Forward = Callable[..., Any]
Handler = Callable[..., Any]
"""It takes the `Original` forward, and then the call's arguments."""


class Swap:
    """Another pack may keep it as "the original forward", so once its step is over it only passes calls on."""

    __slots__ = ("handler", "inner", "replaced")

    def __init__(self, module: nn.Module, handler: Handler, name: str = "forward") -> None:
        self.handler: Handler | None = handler
        self.replaced = vars(module).get(name)
        self.inner = unswapped(getattr(module, name))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.handler is None:
            return self.inner(*args, **kwargs)
        return shielded(self.handler, self.inner, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        """A module that is copied during a step gets the forward that it would have had without Kiln."""
        return copy.deepcopy(self.inner, memo)


def unswapped(forward: Forward) -> Forward:
    return forward.inner if isinstance(forward, Swap) else forward


@contextlib.contextmanager
def swapped(handlers: Iterable[tuple[nn.Module, Handler]], name: str = "forward") -> Iterator[None]:
    swaps = [(vars(module), Swap(module, handler, name)) for module, handler in handlers]
    try:
        for attributes, swap in swaps:
            attributes[name] = swap
        yield
    finally:
        for attributes, swap in swaps:
            swap.handler = None
            if attributes.get(name) is not swap:
                continue
            if swap.replaced is None:
                del attributes[name]
            else:
                attributes[name] = swap.replaced
