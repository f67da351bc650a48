"""Finds the methods and globals that a block runs, so that the server can tell when one was replaced."""

import contextlib
import dis
import enum
import logging
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..contract import Uncompilable, packs
from ..contract.code import fingerprint, functions_within, globals_read
from ..contract.objects import is_plain_class
from ..contract.values import Spec, parts_of, reference, resolve

_WATCHED = (*packs.MODEL_CODE, "torch.nn.modules.")
_CALL_MACHINERY = "torch.nn.modules.module"
_ALWAYS_RUN = ("forward", "__call__", "_call_impl", "__getattr__", "__getattribute__")
"""Python's way to a module is not watched, and the server's layers may go through `super().forward` too."""
_WRITES_OUTSIDE = ("STORE_GLOBAL", "DELETE_GLOBAL")
_NAMED = ("namedtuple", "dataclass", "object", "closure", "reference")


class CodeWatch:
    def __init__(self) -> None:
        self._ran: dict[types.CodeType, str] = {}
        self.has_read_values = False
        """Whether Python was given the values in a tensor."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _on_event(self, frame: types.FrameType, event: str, called: Any) -> None:
        if event == "c_call" and called.__name__ in ("item", "tolist"):
            self.has_read_values |= isinstance(called.__self__, torch.Tensor)
        elif event == "call":
            module = frame.f_globals.get("__name__") or ""
            if module.startswith(_WATCHED) and module != _CALL_MACHINERY:
                self._ran[frame.f_code] = module

    def guards(
        self, classes: Iterable[type], values: Iterable[Spec], stand_ins: dict[int, str]
    ) -> list[tuple[str, str, str]]:
        """(module, dotted path, fingerprint) for each. Call it while the stand-ins, given by id, are installed.

        `classes` are those of the block's modules, and `values` its arguments and the attributes that it read.
        """
        names = {(part[1][0], part[1][1]) for spec in values for part in parts_of(spec) if part[0] in _NAMED}
        found: dict[tuple[str, str], Any] = {name: resolve(*name) for name in names}
        for code, module in self._ran.items():
            for path, target in globals_read(code, sys.modules[module]):
                found[module, path] = target
        helpers = [target for target in found.values() if isinstance(target, type)]
        for cls in {base for used in (*classes, *helpers) for base in used.__mro__}:
            found.update(self._methods(cls))
        guards = []
        for (module, path), target in sorted(found.items()):
            mark = stand_ins.get(id(target)) or fingerprint(target)
            if mark is not None:
                guards.append((module, path, mark))
        return guards

    def refuse_pack_state(self) -> None:
        """The worker's copy of a pack has not lived the server's life, and an artifact would repeat no side effect."""
        for code, module in self._ran.items():
            if not packs.is_pack_module(module):
                continue
            names = [step.argval for step in dis.get_instructions(code) if step.opname in _WRITES_OUTSIDE]
            names += [path for path, target in globals_read(code, sys.modules[module]) if _is_state(target)]
            if names:
                raise Uncompilable(f"it uses the variable {names[0]} of its pack ({packs.pack_named_in(module)})")

    def literals(self) -> set[str]:
        """The names that the code spells out, and so the only options that it can single out from a copy."""
        return {text for code in self._ran for text in _literals(code.co_consts)}

    def _methods(self, cls: type) -> Iterator[tuple[tuple[str, str], Any]]:
        try:
            module, qualname = reference(cls)
        except Uncompilable:
            return
        for name in dir(cls):
            method = getattr(cls, name, None)
            has_run = name in _ALWAYS_RUN or any(each.__code__ in self._ran for each in functions_within(method))
            # A module's class attributes are described with its own, and so need no guard here.
            if has_run or (is_plain_class(cls) and not callable(method) and not name.startswith("__")):
                yield (module, f"{qualname}.{name}"), method


def _is_state(target: Any) -> bool:
    is_fixed = callable(target) or isinstance(target, (types.ModuleType, logging.Logger, enum.Enum))
    return not is_fixed and fingerprint(target) is None


def _literals(constants: Iterable[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, (tuple, frozenset)):
            yield from _literals(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """An artifact serves whichever attention kernel the user chose, so that kernel's code is no guard."""
    observer = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(observer)
