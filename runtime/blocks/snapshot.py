"""Notices any change to a module but that of its weights. It is asked at each call, so its loops are left to C."""

import functools
from collections.abc import Mapping
from dataclasses import is_dataclass
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import nn

from ...contract.values import OPAQUE, decode, encode_or_opaque, parts_of
from .. import host
from .swap import unswapped

_TORCH_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training"}
_ancestors = attrgetter("__mro__")


@functools.cache
def is_setting(name: str) -> bool:
    return (
        name not in _TORCH_ATTRIBUTES
        and name != "forward"
        and name not in host.SCRATCH_ATTRIBUTES
        and not (name.startswith("__") or host.is_loader_attribute(name))
    )


def class_tables(cls: type) -> list[Mapping[str, Any]]:
    """The attributes of a module's class and its bases, the last to be looked at first."""
    return [vars(base) for base in reversed(cls.__mro__) if base not in nn.Module.__mro__]


def class_settings(table: Mapping[str, Any]) -> list[str]:
    """Methods and properties are code, which has guards of its own."""
    return [
        name for name in filter(is_setting, table) if not (callable(table[name]) or hasattr(table[name], "__get__"))
    ]


def _as_it_is_now(value: Any) -> Any:
    """A copy of what could change in place, as far as a block's description would hold it."""
    if type(value) not in (list, dict, tuple) and not is_dataclass(value):
        return value
    spec = encode_or_opaque(value)
    return copy if spec is not OPAQUE and (copy := decode(spec)) == value else value


def _may_hold_objects(value: Any) -> bool:
    return not (value is None or isinstance(value, (bool, int, float, str)))


class Snapshot:
    def __init__(self, module: nn.Module) -> None:
        parts = list(module.modules())
        instances = [vars(part) for part in parts]
        self._parts, self._types = parts, list(map(type, parts))
        self._classes = list(dict.fromkeys(self._types))
        self._ancestors = list(map(_ancestors, self._classes))
        classes = [table for cls in self._classes for table in class_tables(cls)]
        self._attributes: list[Mapping[str, Any]] = [*instances, *classes]
        self._class_tables = classes
        self._setting_names = self._read_setting_names()
        tensor_tables: list[dict[str, Any]] = [table for part in parts for table in (part._parameters, part._buffers)]

        # Tensors are left out: they are read anew for each call, and `==` on them is no comparison.
        places: list[tuple[Mapping[str, Any], str]] = [
            *((own, name) for own in instances for name in filter(is_setting, own)),
            *((table, name) for table in classes for name in class_settings(table)),
            *((table, name) for table in tensor_tables for name in table),
        ]
        places = [(table, name) for table, name in places if not torch.is_tensor(table[name])]
        self._tables, self._names = [table for table, _ in places], [name for _, name in places]
        self._values = [_as_it_is_now(table[name]) for table, name in places]
        # An object is equal to itself whatever has happened to it.
        specs = [(value, encode_or_opaque(value)) for value in self._values if _may_hold_objects(value)]
        self._objects = [pair for pair in specs if any(part[0] in ("object", "closure") for part in parts_of(pair[1]))]
        for table in classes:
            methods = [name for name, value in table.items() if hasattr(value, "__get__")]
            self._tables += [table] * len(methods)
            self._names += methods
            self._values += map(table.__getitem__, methods)

        # The root's hooks and forward run around Kiln's forward as they would around its own.
        self._below_root = instances[1:]
        registries: list[dict[Any, Any]] = [
            *(part._modules for part in parts),
            *(hooks for part in parts[1:] for hooks in (part._forward_hooks, part._forward_pre_hooks)),
        ]
        # Most tables are empty, which is quicker to tell than that they are equal.
        self._empty = [table for table in (*registries, *tensor_tables) if not table]
        self._registries, tensor_tables = list(filter(None, registries)), list(filter(None, tensor_tables))
        self._registered = list(map(dict, self._registries))
        self._forwards = self._foreign_forwards()

        self._counted: list[Mapping[str, Any]] = [*tensor_tables, *self._attributes]
        self._counts = list(map(len, self._counted))
        self._tensor_counts = self._counts[: len(tensor_tables)]

    def holds(self) -> bool:
        if list(map(type, self._parts)) != self._types or list(map(_ancestors, self._classes)) != self._ancestors:
            return False
        try:
            if list(map(getitem, self._tables, self._names)) != self._values:
                return False
        except (KeyError, RuntimeError, ValueError):  # An attribute is gone, or is now an array.
            return False
        if any(encode_or_opaque(value) != spec for value, spec in self._objects):
            return False
        if any(self._empty) or self._registries != self._registered or self._foreign_forwards() != self._forwards:
            return False
        if (counts := list(map(len, self._counted))) == self._counts:
            return True
        # ComfyUI's own notes on a layer come and go.
        if (
            counts[: len(self._tensor_counts)] != self._tensor_counts
            or self._read_setting_names() != self._setting_names
        ):
            return False
        self._counts = counts
        return True

    def _read_setting_names(self) -> list[list[str]]:
        """With every name of the classes, since an artifact's guards may be those of an equivalent class."""
        return [*(list(filter(is_setting, own)) for own in self._attributes), *map(list, self._class_tables)]

    def _foreign_forwards(self) -> list[Any]:
        """Kiln's own swaps come and go, and change nothing."""
        return [
            unswapped(own["forward"])
            for own in self._below_root
            if "forward" in own and getattr(own["forward"], "replaced", True) is not None
        ]
