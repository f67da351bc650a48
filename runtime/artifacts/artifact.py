"""A store entry as the server uses it: its guards, its loaded program, and what it has earned in trust."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from ... import backends
from ...contract.messages import Casts
from ...contract.values import Spec, decode, frozen
from ...store import Entry, Scratch
from ..blocks.call import Call
from . import quarantine
from .guards import Guards
from .history import History
from .trust import Trust

_LOOKUP_EVERY_S = 600


class Artifact:
    def __init__(self, entry: Entry, history: History) -> None:
        self.entry, self.trust = entry, Trust(entry, history)
        self.backend = entry.key.parts["backend"]
        self.region = entry.key.parts["region"]
        self._options_set: dict[str, Spec] = dict(entry.meta.get("options_set", ()))
        self.guards = Guards(entry.meta["guards"], numbers_blocks="block_index" in self._options_set)
        self.declined: str | None = entry.meta.get("declined")
        """Why the worker found that such calls cannot be compiled. There is no program then."""
        self.calls_back: bool = entry.meta.get("calls_back", False)
        """Whether the block needs Python. With `declined`, another backend may still compile it."""
        self.casts: Casts = entry.meta.get("casts", {})
        self.int8_copies: list[int] = entry.meta.get("int8_copies", [])
        """The positions of the weights that its program takes in 8 bits."""
        self.takes_stored_weights = not (self.int8_copies or entry.meta.get("has_packed_layers"))
        self.written: list[int] = entry.meta.get("written", [])
        self.returned: Spec = frozen(entry.meta.get("returned", ()))
        self.program: backends.Program | None = None
        self.looked_up_at = time.monotonic()
        self._copy: Scratch | None = None

    @property
    def is_fresh(self) -> bool:
        """Loaded, still in the store, and looked up so lately that the store knows it is in use."""
        is_recent = time.monotonic() - self.looked_up_at < _LOOKUP_EVERY_S
        return self.program is not None and is_recent and self.entry.path.exists()

    def load(self, device: torch.device, temp: Path, copy_out: Callable[[Entry, Path], None]) -> None:
        """From a private copy: eviction or damage in the cache must never reach code that is mapped."""
        self._copy = Scratch(temp)
        try:
            copy_out(self.entry, folder := self._copy.path / "a")
            load = partial(backends.backend(self.backend).load, folder, self.entry.meta["handle"])
            label = quarantine.label(self.entry.id, self.backend, self.region)
            self.program = quarantine.marked(quarantine.marked(load, label)(device), label)
        except BaseException:
            self.drop_files()
            raise

    def drop_files(self) -> None:
        """After the program's first call."""
        if self._copy is not None:
            self._copy.remove()
            self._copy = None

    def deliver(self, call: Call, outputs: Sequence[torch.Tensor]) -> object:
        """Change the inputs and options that the block would have changed, and give what it would have returned."""
        options = {name: decode(spec, call.tensors) for name, spec in self._options_set.items()}
        result = call.settle(decode(self.returned, [*call.tensors, *outputs[len(self.written) :]]))
        # Nothing of Kiln's may follow these writes. If it failed, eager would run on what they have left.
        if call.options is not None:
            call.options.update(options)
        for place, index in enumerate(self.written):
            call.tensors[index].copy_(outputs[place])
        return result
