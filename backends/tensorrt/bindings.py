"""The tensors that the server binds to an engine, and the check that TensorRT sees them in the same way."""

from collections.abc import Mapping
from typing import Any, TypedDict

VARIES = -1
_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "INT64": "int64",
    "INT32": "int32",
    "INT8": "int8",
    "UINT8": "uint8",
    "BOOL": "bool",
}
DTYPE_NAMES = frozenset(_DTYPES.values())


class Binding(TypedDict):
    dtype: str
    smallest: list[int]
    largest: list[int]
    """Of an output, the sizes that follow from the inputs' are VARIES at both ends."""


Bindings = dict[str, Binding]
"""By their names in the engine, in the order of the program's inputs or outputs."""


def binding(dtype: Any, smallest: Any, largest: Any) -> Binding:
    """From TensorRT's own type and shapes."""
    return {"dtype": _DTYPES.get(dtype.name, dtype.name), "smallest": list(smallest), "largest": list(largest)}


def require_same(inputs: Bindings, outputs: Bindings, found: Mapping[str, Binding]) -> None:
    """TensorRT takes bare addresses, so another type or size would read or write the wrong memory without a word."""
    # It may drop an input that nothing reads, merges outputs that are one tensor, and adds one for an update in place.
    if (given := found.keys() - inputs.keys()) != outputs.keys():
        raise RuntimeError(f"TensorRT error: the engine gives {sorted(given)}, not {list(outputs)}")
    for name, theirs in found.items():
        if not (inputs[name] == theirs if name in inputs else _may_be_same(outputs[name], theirs)):
            ours = inputs.get(name) or outputs[name]
            raise RuntimeError(f"TensorRT error: the engine's {name} is {_describe(theirs)}, not {_describe(ours)}")


def _may_be_same(ours: Binding, theirs: Binding) -> bool:
    sizes = ours["largest"], theirs["largest"]
    if ours["dtype"] != theirs["dtype"] or len(sizes[0]) != len(sizes[1]):
        return False
    return all(one == other or VARIES in (one, other) for one, other in zip(*sizes, strict=True))


def _describe(binding: Binding) -> str:
    return f"{binding['dtype']} from {binding['smallest']} to {binding['largest']}"
