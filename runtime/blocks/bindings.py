"""Notices when a dotted name comes to mean another object. It is asked at each call, so its loops are left to C."""

import sys
from collections.abc import Iterable
from operator import getitem
from types import ModuleType
from typing import Any

from ...contract.code import functions_within

_FUNCTION_PARTS = ("__code__", "__defaults__")


class Bindings:
    def __init__(self, paths: Iterable[tuple[str, str]]) -> None:
        """Each is a module's name and a dotted path within it. Raises KeyError or AttributeError if one is missing."""
        entries: dict[tuple[int, str], Any] = {}
        attributes: dict[tuple[int, str], Any] = {}
        for module, path in paths:
            entries[id(sys.modules), module], owner = sys.modules, sys.modules[module]
            for name in path.split("."):
                # A module's table is read several times faster than its attribute.
                if type(owner) is ModuleType and name in vars(owner):
                    entries[id(owner), name] = vars(owner)
                else:
                    attributes[id(owner), name] = owner
                owner = getattr(owner, name)
            # A function keeps its name when it is given other code.
            for function in functions_within(owner):
                attributes.update({(id(function), part): function for part in _FUNCTION_PARTS})
        self._tables, self._keys = list(entries.values()), [name for _, name in entries]
        self._owners, self._names = list(attributes.values()), [name for _, name in attributes]
        self._seen = self._read()

    def hold(self) -> bool:
        try:
            return self._read() == self._seen
        except (KeyError, AttributeError, RuntimeError, ValueError):  # A name is gone, or is now an array.
            return False

    def _read(self) -> list[Any]:
        return [*map(getitem, self._tables, self._keys), *map(getattr, self._owners, self._names)]
