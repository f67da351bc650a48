"""Takes ComfyUI's plain objects and closures apart, and puts closures together again."""

import dis
import functools
import inspect
import types
from typing import Any

import torch

_MAKERS = ("__init__", "__post_init__")


@functools.cache
def is_plain_class(cls: type) -> bool:
    """Whether its instances are values: ComfyUI's own, nothing but attributes, and set only when they are made.

    An object that changes, such as a cache, would make each call a new kind of call, and no copy could stand for it.
    """
    own = cls.__mro__[:-1]
    if not own or issubclass(cls, torch.nn.Module) or not all(base.__module__.startswith("comfy.") for base in own):
        return False
    methods = [method for name, method in inspect.getmembers(cls, inspect.isfunction) if name not in _MAKERS]
    return not any(map(_stores_in_attribute, methods))


def _stores_in_attribute(method: Any) -> bool:
    """As in `self.last = x` or `self.cache[key] = x`. The trace finds subtler ways, at the price of a job."""
    steps = [step.opname for step in dis.get_instructions(method)]
    return "STORE_ATTR" in steps or ("LOAD_ATTR", "STORE_SUBSCR") in zip(steps, steps[2:], strict=False)


@functools.cache
def _slots(cls: type) -> tuple[str, ...]:
    return tuple(name for name, member in inspect.getmembers(cls, inspect.ismemberdescriptor))


def state_of(instance: Any) -> dict[str, Any]:
    cls: type = type(instance)
    in_slots = {name: getattr(instance, name) for name in _slots(cls) if hasattr(instance, name)}
    return {**getattr(instance, "__dict__", {}), **in_slots}


def inner_code(function: Any) -> list[types.CodeType]:
    """That of every function which `function` defines, at any depth, in an order that all processes agree on."""
    found = [inspect.unwrap(function).__code__]
    for code in found:
        found += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return found[1:]


def closure_of(function: types.FunctionType) -> tuple[Any, ...]:
    """All that tells it from other functions with the same code. Raises ValueError for a variable that is not set."""
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return cells, function.__defaults__, function.__kwdefaults__


def make_closure(maker: Any, number: int, cells: list[Any], defaults: Any, keyword_defaults: Any) -> Any:
    """`number` is the place of its code in `inner_code(maker)`."""
    namespace, closure = inspect.unwrap(maker).__globals__, tuple(map(types.CellType, cells))
    function = types.FunctionType(inner_code(maker)[number], namespace, None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    return function
