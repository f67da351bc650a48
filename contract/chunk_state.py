"""What the layers of a video VAE keep from one chunk to the next, as an argument and a result of their block.

LTX's layers keep it in a table of their own, by thread. SeedVR2's keep it in a table that they are passed, by layer.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch import nn

BY_THREAD = "temporal_cache_state"
_BY_LAYER = "memory_cache"
_ARGUMENT = "kiln_state"

State = dict[str, Any]
"""By the dotted path of each layer that keeps something."""


class ChunkState:
    """The places in which one block's layers keep their state."""

    def __init__(self, places: dict[str, tuple[dict[Any, Any], Any]]) -> None:
        self._places = places

    @staticmethod
    def may_be_in(block: nn.Module) -> bool:
        names = getattr(getattr(type(block).forward, "__code__", None), "co_varnames", ())
        return _BY_LAYER in names or any(BY_THREAD in vars(part) for part in block.modules())

    @classmethod
    def of(cls, block: nn.Module, kwargs: dict[str, Any]) -> "ChunkState":
        if type(table := kwargs.get(_BY_LAYER)) is dict:
            return cls({path: (table, part) for path, part in block.named_modules()})
        owners = ((path, vars(part).get(BY_THREAD)) for path, part in block.named_modules())
        return cls({path: (table, threading.get_ident()) for path, table in owners if type(table) is dict})

    def as_argument(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keywords of the same call for `call_with_state`."""
        emptied: dict[str, Any] = {_BY_LAYER: {}} if type(kwargs.get(_BY_LAYER)) is dict else {}
        return {**kwargs, **emptied, _ARGUMENT: self.read()}

    def read(self) -> State:
        return {path: table[key] for path, (table, key) in self._places.items() if key in table}

    def write(self, state: State) -> None:
        for path, (table, key) in self._places.items():
            if path in state:
                table[key] = state[path]
            else:
                table.pop(key, None)


def call_with_state(
    block: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Gives what `forward` does. If the keywords hold a state, the next state comes with it, and none is kept."""
    if _ARGUMENT not in kwargs:
        return forward(*args, **kwargs)
    own: dict[str, Any] = {name: {} if name == _BY_LAYER and value == {} else value for name, value in kwargs.items()}
    places = ChunkState.of(block, own)
    before = places.read()
    places.write(own.pop(_ARGUMENT))
    try:
        return forward(*args, **own), places.read()
    finally:
        places.write(before)
