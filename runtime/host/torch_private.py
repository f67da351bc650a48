"""The private parts of torch that the server's side needs. They are looked up once, and none is needed to import."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..shield import stand_aside

MISSING: list[str] = []
"""The names that this torch lacks. With any, Kiln stands aside."""


def _find(name: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        MISSING.append(name.replace(":", "."))
        return otherwise


_function_modes = _find("torch.overrides:_get_current_function_mode_stack")
_dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
_DispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode", object)
_tensor_guards = _find("torch:_C._dynamo.guards.TensorGuards")
_global_hooks = [_find(f"torch.nn.modules.module:_global_forward_{kind}") for kind in ("hooks", "pre_hooks")]
push_mode: Callable[[Any], None] = _find("torch.utils._python_dispatch:_push_mode")
pop_mode: Callable[[], Any] = _find("torch.utils._python_dispatch:_pop_mode")


def active_modes() -> list[Any]:
    """Torch's function modes and then its dispatch modes, the innermost last."""
    return [*_function_modes(), *_dispatch_modes()]


def has_global_hooks() -> bool:
    return any(_global_hooks)


def tensor_guards(tensors: Sequence[torch.Tensor]) -> Any:
    """Its `check` compares the types, devices, sizes and strides of many tensors in one call. It keeps none alive."""
    return _tensor_guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def is_on_side_stream(device: torch.device) -> bool:
    """Torch knows this without asking the driver."""
    return bool(torch._C._cuda_getCurrentRawStream(device.index or 0))


class Observer(_DispatchMode):
    """Sees each of torch's ops once it has run, and changes nothing.

    It works below Python. Under a function mode, torch's functions call themselves again by their global names, so a
    pack's wrapper around one would run twice.
    """

    supports_higher_order_operators = True
    has_missed_ops = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """What a pack has compiled goes on running compiled."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first op would import Dynamo, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        try:
            self.observe(func, args, kwargs, result)
        except Exception as error:
            self.has_missed_ops = True
            stand_aside(error)
        return result

    def observe(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        raise NotImplementedError
