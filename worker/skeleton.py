"""Rebuilds a block from its description, with random numbers for weights and inputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..backends.ops.opaque_call import ADAPTER, describe_call, opaque_call
from ..backends.ops.opaque_linear import Layer, opaque_linear
from ..contract import Uncompilable
from ..contract.messages import WEIGHT
from ..contract.packs import is_pack_module, pack_named_in
from ..contract.values import OPAQUE, Spec, decode, dtype_name, encode_or_opaque, frozen, resolve
from .examples import random_tensors
from .options import Hidden
from .packed_layer import PackedLinear
from .weight_stand_in import weight_stand_in

Slot = tuple[dict[str, Any], str]

_SPARE_ROWS = 32


class Unimportable(Uncompilable):
    """A pack's file needs something that only the server has, such as the server itself."""

    def __init__(self, module: str) -> None:
        file, pack = module.rpartition(".")[2], pack_named_in(module)
        super().__init__(f"its class is in {file}.py, which cannot be imported outside the server ({pack})")
        self.module = module


def _class_named(module: str, name: str) -> Any:
    try:
        return resolve(module, name)
    except Exception as error:
        # These two are the machine's, and may pass.
        if not is_pack_module(module) or isinstance(error, (MemoryError, OSError)):
            raise
        raise Unimportable(module) from error


class _OpaqueLinear(torch.nn.Module):
    """A block may ask whether it has a bias, but a trace that looks into it fails."""

    def __init__(self, number: int, description: dict[str, Any]) -> None:
        super().__init__()
        self._number, self.is_exact = number, description.get("is_exact", False)
        self.in_features, self.out_features = description["opaque"]
        self.weight, self.bias = (object() if name in description["has"] else None for name in ("weight", "bias"))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = opaque_linear(input, self._number, self.out_features)
        return result


def _random_matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return random_tensors([([rows + _SPARE_ROWS, columns], dtype_name(dtype))], device, weights=True)[0]


def _random_linear(matrix: Callable[..., torch.Tensor], number: int, rows: int, input: torch.Tensor) -> torch.Tensor:
    """Layers of one shape take their weights from one matrix, each from another row on."""
    weight = matrix(rows, input.shape[-1], input.dtype, input.device)[number % _SPARE_ROWS :][:rows]
    return torch.nn.functional.linear(input, weight)


def _with_adapter(forward: Layer, path: str, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A bypass LoRA stays with the server, so that its rank, strength and kind are no part of the artifact."""
    result: torch.Tensor = opaque_call([input, forward(input, *args, **kwargs)], describe_call(ADAPTER, path))[0]
    return result


def _mark(value: Any) -> object:
    """`isinstance` would count as a use of a hidden value."""
    return (id(value), len(value), encode_or_opaque(value)) if type(value) in (list, dict) else id(value)


class Skeleton:
    def __init__(self, description: dict[str, Any], device: torch.device) -> None:
        self._device = device
        self._matrices = functools.cache(_random_matrix)
        self._slots: list[Slot] = []
        self.owners: list[torch.nn.Module] = []
        """The module that holds each weight."""
        self.opaque_layers: list[Layer] = []
        """Exact ones, in place of those that only the server has."""
        self.described: dict[torch.nn.Module, tuple[str, dict[str, Spec]]] = {}
        """Each module's dotted path, and the specs of its attributes."""
        self.paths: dict[int, str] = {}
        """By id, of the modules and of the attributes that are objects. A call out of the artifact may pass them on."""
        self.module = self._build(description, "")

    def bind(self, weights: Sequence[torch.Tensor]) -> None:
        for (table, name), weight in zip(self._slots, weights, strict=True):
            table[name] = weight

    def plausible(self, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """These random weights, with the scales that quantised layers need."""
        return [
            owner.plausible(name, weight) if isinstance(owner, PackedLinear) else weight
            for owner, (_, name), weight in zip(self.owners, self._slots, weights, strict=True)
        ]

    def state(self) -> list[dict[str, object]]:
        """Differs after a call that stored something on the block."""
        tables = [table for part in self.module.modules() for table in (vars(part), part._buffers, part._parameters)]
        classes = dict.fromkeys(type(part) for part in self.module.modules() if is_pack_module(type(part).__module__))
        return [{name: _mark(value) for name, value in table.items()} for table in (*tables, *map(vars, classes))]

    def _build(self, description: dict[str, Any], path: str) -> torch.nn.Module:
        if "opaque" in description:
            number = len(self.opaque_layers)
            layer = _OpaqueLinear(number, description)
            self.opaque_layers.append(functools.partial(_random_linear, self._matrices, number, layer.out_features))
            self._set_attributes(layer, description, path)
            return layer
        if "packed" in description:
            return self._build_packed(description, path)
        cls = _class_named(*description["class"])
        if not issubclass(cls, torch.nn.Module):
            raise TypeError(f"{cls.__name__} is not a module")
        module: torch.nn.Module = object.__new__(cls)
        torch.nn.Module.__init__(module)
        self._set_attributes(module, description, path)
        if description.get("adapted"):
            vars(module)["forward"] = functools.partial(_with_adapter, module.forward, path)
        if hasattr(cls, "comfy_cast_weights"):
            # With matching dtypes the cast is nothing, so one trace serves resident and offloaded layers alike.
            vars(module)["comfy_cast_weights"] = True
        for table_name, name, filled in description["tensors"]:
            table = vars(module) if table_name == "__dict__" else vars(module)[table_name]
            table[name] = None
            if filled:
                self._slots.append((table, name))
                self.owners.append(module)
        for name, child in description["children"]:
            module._modules[name] = child and self._build(child, f"{path}.{name}".lstrip("."))
        return module

    def _set_attributes(self, module: torch.nn.Module, description: dict[str, Any], path: str) -> None:
        specs = description.get("attributes", {})
        self.described[module], self.paths[id(module)] = (path, specs), path
        for name, spec in specs.items():
            if spec[0] == WEIGHT:
                vars(module)[name] = weight_stand_in(decode(spec[1]), self._device)
                continue
            value = vars(module)[name] = Hidden(("its attribute", name)) if frozen(spec) == OPAQUE else decode(spec)
            if spec[0] in ("opaque", "object", "dataclass"):
                self.paths[id(value)] = f"{path}.{name}".lstrip(".")

    def _build_packed(self, description: dict[str, Any], path: str) -> PackedLinear:
        layer = PackedLinear(description)
        self._set_attributes(layer, description, path)
        self._slots += [(layer.tensors, name) for name in layer.tensors]
        self.owners += [layer] * len(layer.tensors)
        if description.get("adapted"):
            vars(layer)["forward"] = functools.partial(_with_adapter, layer.forward, path)
        return layer
