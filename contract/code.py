"""Fingerprints of the functions and globals that a trace ran, which the server checks against its own."""

import argparse
import dis
import functools
import hashlib
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from .packs import MODEL_PACKAGES, shared_name
from .values import OPAQUE, encode_or_opaque, parts_of

STOCK = "stock"
"""The fingerprint of a function that the trace stands in for: any version will do, as long as it is ComfyUI's."""
ATTENTION = "attention"
"""The fingerprint of a name for the attention function: it must be ComfyUI's, and the one that Kiln's op calls."""

_STOCK_PACKAGES = (*MODEL_PACKAGES, "comfy_kitchen", "torch")
_NAMESPACES = (types.ModuleType, type, argparse.Namespace)
_PROCESS_STATE = ("object", "member")
"""Globals of these kinds, such as the state of the VRAM, rightly differ between the server and its worker."""


def _code_text(code: types.CodeType) -> str:
    """The code without file name and line numbers, so that an edit elsewhere in its file changes nothing."""
    constants = [
        _code_text(constant)
        if isinstance(constant, types.CodeType)
        else repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)
        for constant in code.co_consts
    ]
    return repr((code.co_code, constants, code.co_names, code.co_varnames))


def _as_function(target: Any) -> Any:
    """What runs when a method or a property is used."""
    return target.fget if isinstance(target, property) else getattr(target, "__func__", target)


def functions_within(target: Any) -> Iterator[types.FunctionType]:
    """The function behind a method or a property, and those that it decorates."""
    while isinstance(target := _as_function(target), types.FunctionType):
        yield target
        target = getattr(target, "__wrapped__", None)


def fingerprint(target: Any) -> str | None:
    """Text that is equal in two processes when `target` behaves the same. None for state that cannot be compared."""
    target = _as_function(target)
    if isinstance(target, types.WrapperDescriptorType):
        return target.__qualname__
    if isinstance(target, types.FunctionType):
        # A default `{}` is shared state that ComfyUI writes to.
        defaults = [*(target.__defaults__ or ()), *(target.__kwdefaults__ or {}).values()]
        text = _code_text(target.__code__) + repr([encode_or_opaque(d) for d in defaults if not isinstance(d, dict)])
        if hasattr(target, "__wrapped__"):
            text += str(fingerprint(target.__wrapped__))
        return hashlib.sha256(text.encode()).hexdigest()[:16]
    if isinstance(target, (type, types.BuiltinFunctionType)):
        return f"{shared_name(target.__module__ or '')}.{target.__qualname__}"
    if isinstance(target, (dict, list)):
        return None
    spec = encode_or_opaque(target)
    return None if spec is OPAQUE or any(part[0] in _PROCESS_STATE for part in parts_of(spec)) else repr(spec)


def is_stock(function: Any) -> bool:
    """Whether ComfyUI or torch wrote this. The file decides, since `functools.wraps` copies every name."""
    function = _as_function(function)
    if isinstance(function, (types.BuiltinFunctionType, types.WrapperDescriptorType, types.MethodDescriptorType)):
        return True
    if not isinstance(function, types.FunctionType):
        return False
    folders = [folder for name in _STOCK_PACKAGES for folder in getattr(sys.modules.get(name), "__path__", ())]
    if not function.__code__.co_filename.startswith(tuple(folder + os.sep for folder in folders)):
        return False
    return not hasattr(function, "__wrapped__") or is_stock(function.__wrapped__)


@functools.cache
def _dotted_names(code: types.CodeType) -> list[list[str]]:
    """Each global that the code loads, with the attributes that it takes from it in a row."""
    chains: list[list[str]] = []
    is_open = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            chains.append([instruction.argval])
            is_open = True
        elif is_open and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            is_open = False
    return chains


def globals_read(code: types.CodeType, module: types.ModuleType) -> Iterator[tuple[str, Any]]:
    """Each global that the code names, followed through modules and classes, and its value: `comfy.ops.cast_to`."""
    for first, *attributes in _dotted_names(code):
        if first not in vars(module):
            continue
        path, target = first, vars(module)[first]
        for name in attributes:
            if not (isinstance(target, _NAMESPACES) and hasattr(target, name)):
                break
            path, target = f"{path}.{name}", getattr(target, name)
        yield path, target
