"""Finds the attributes that a block reads. Others, such as what another pack left behind, must not cost a build."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from ..contract import packs
from ..contract.messages import ABSENT
from ..contract.values import Spec, frozen


class AttributeWatch:
    def __init__(self, described: Mapping[nn.Module, tuple[str, Mapping[str, Spec]]]) -> None:
        """`described` gives each module's path and the specs of its attributes."""
        self._described = described
        self._read: set[tuple[nn.Module, str]] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def read(module: nn.Module, name: str) -> Any:
            if name != "__dict__":
                self._read.add((module, name))
            elif module in self._described and sys._getframe(1).f_globals["__name__"].startswith(packs.MODEL_CODE):
                self._read.update((module, each) for each in self._described[module][1])
            return object.__getattribute__(module, name)

        nn.Module.__getattribute__ = read  # type: ignore[assignment, method-assign]
        try:
            yield
        finally:
            del nn.Module.__getattribute__

    def guards(self) -> list[tuple[str, str, Spec]]:
        found = []
        for module, name in self._read:
            path, specs = self._described.get(module, (None, {}))
            # A plain weight has no spec, and that of a quantised one must not pass for it.
            if path is not None and (name in specs or name == "weight" or not hasattr(module, name)):
                found.append((path, name, frozen(specs.get(name, ABSENT))))
        return sorted(found, key=lambda guard: guard[:2])
