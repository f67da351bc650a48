"""Finds the methods and globals that a block runs, so that the server can tell when one was replaced."""

import argparse
import contextlib
import dis
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from ..contract import Uncompilable
from ..contract.code import fingerprint
from ..contract.values import reference

_WATCHED = ("comfy.", "torch.nn.modules.")
_CALL_MACHINERY = "torch.nn.modules.module"
_NAMESPACES = (types.ModuleType, type, argparse.Namespace)


class CodeWatch:
    def __init__(self) -> None:
        self._ran: dict[types.CodeType, str] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _on_event(self, frame: types.FrameType, event: str, _: object) -> None:
        if event == "call":
            module = frame.f_globals.get("__name__") or ""
            if module.startswith(_WATCHED) and module != _CALL_MACHINERY:
                self._ran[frame.f_code] = module

    def guards(self, classes: Iterable[type], stand_ins: dict[int, str]) -> list[tuple[str, str, str]]:
        """(module, dotted path, fingerprint) for each. Call it while the stand-ins, given by id, are installed."""
        found: dict[tuple[str, str], Any] = {}
        for code, module in self._ran.items():
            for path, target in _globals_read(code, sys.modules[module]):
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
            # The server's layers may take the path through `super().forward`, which the trace never does.
            if name == "forward" or (isinstance(method, types.FunctionType) and method.__code__ in self._ran):
                yield (module, f"{qualname}.{name}"), method


def _literals(constants: Iterable[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, (tuple, frozenset)):
            yield from _literals(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def _globals_read(code: types.CodeType, module: types.ModuleType) -> Iterator[tuple[str, Any]]:
    """Each global that the code names, followed through modules and classes: `comfy.ops.cast_to`."""
    path: list[str] = []
    target: Any = None
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname == "EXTENDED_ARG":
            continue
        follows = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if path and follows and isinstance(target, _NAMESPACES) and hasattr(target, name):
            path.append(name)
            target = getattr(target, name)
            continue
        if path:
            yield ".".join(path), target
            path = []
        if instruction.opname == "LOAD_GLOBAL" and name in vars(module):
            path, target = [name], vars(module)[name]
