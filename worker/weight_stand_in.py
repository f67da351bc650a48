"""What a block sees when it looks at a weight that the trace does not hold as the server does.

ComfyUI chooses products and kernels by a weight's class and layout, so the stand-in answers as the real one would.
"""

import importlib
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from ..contract import Uncompilable

_LOOKS_INSIDE = "it computes with the weight of a layer that keeps it in a format of its own"
_QUESTIONS = frozenset({"__get__", "size", "dim", "numel", "is_floating_point"})
_INT8_LAYOUT = "TensorWiseINT8Layout"


class _Answers:
    """Comes before the real class, whose own handlers would look for the data."""

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in _QUESTIONS:
            raise Uncompilable(_LOOKS_INSIDE)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> Any:
        raise Uncompilable(_LOOKS_INSIDE)


def _hidden(_: object) -> Any:
    raise Uncompilable(_LOOKS_INSIDE)


def weight_stand_in(facts: Mapping[str, Any], device: torch.device) -> Any:
    """`facts` are what the server's `weight_facts` gave."""
    base = importlib.import_module("comfy.quant_ops").QuantizedTensor if facts["is_quantised"] else torch.Tensor
    answers = {**facts["notes"], **dict.fromkeys(facts["hidden"], property(_hidden)), "device": device}
    if "params" in facts:
        hidden = dict.fromkeys(facts["hidden_params"], property(_hidden))
        answers["_params"] = type("Params", (SimpleNamespace,), hidden)(**facts["params"])
    cls: Any = type(base.__name__, (_Answers, base), answers)
    return torch.Tensor._make_wrapper_subclass(cls, facts["shape"], dtype=facts["dtype"], device=torch.device("meta"))


def require_real(weight: object) -> None:
    if isinstance(weight, _Answers):
        raise Uncompilable(_LOOKS_INSIDE)


def through_the_layer(linear_input_act: Callable[..., Any]) -> Callable[..., Any]:
    """In place of ComfyUI's function that folds an activation into a layer's product. The compiler does the folding."""

    def stand_in(linear: Any, *args: Any, **kwargs: Any) -> Any:
        weight = linear.weight
        is_int8 = isinstance(weight, _Answers) and getattr(weight, "_layout_cls", None) == _INT8_LAYOUT
        if not (is_int8 or vars(linear).get("is_exact")):
            return linear_input_act(linear, *args, **kwargs)
        is_folded = is_int8 and not (linear._full_precision_mm or getattr(weight._params, "transposed", False))

        def multiply(input: torch.Tensor) -> Any:
            # ComfyUI's folded form never calls the layer, and so leaves out a bypass LoRA on it.
            return type(linear).forward(linear, input) if is_folded else linear(input)

        vars(multiply).update(weight=None, _full_precision_mm=True)
        return linear_input_act(multiply, *args, **kwargs)

    return stand_in
