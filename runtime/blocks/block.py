"""Describes a module without its weights."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...backends.ops.opaque_call import LiveBlock
from ...contract import Uncompilable, digest
from ...contract.code import is_stock
from ...contract.messages import WEIGHT, Casts
from ...contract.objects import inner_code
from ...contract.packing import UNPACKED, Packing
from ...contract.packs import blame, is_pack_module, pack_of
from ...contract.values import OPAQUE, PLAIN_TENSORS, Spec, encode_or_opaque, reference
from .. import host
from .capture import computes_as_plain, layer_kind, may_multiply_its_own_way, weight_names
from .packed import PackedLayer, is_patched, packed_layer
from .snapshot import Snapshot, class_settings, class_tables, is_setting
from .swap import Forward, unswapped
from .weights import Weights

Packs = Callable[[Packing], bool] | None

_NUMBERING = re.compile(r"(layer|block)_(id|idx|index|num)")


def is_own_method(module: nn.Module, name: str, value: Any) -> bool:
    """ComfyUI undoes an object patch by storing the original bound method on the instance."""
    return getattr(value, "__self__", None) is module and value.__func__ is getattr(type(module), name, None)


def _is_unused_number(cls: type, name: str) -> bool:
    """A block's place in its list would keep equal blocks from sharing an artifact. A trace that needs it declines."""
    if not _NUMBERING.fullmatch(name):
        return False
    methods = inspect.getmembers(cls, inspect.isfunction)
    return not any(name in method.__code__.co_names for key, method in methods if key != "__init__")


@functools.cache
def _names_in_code(cls: type) -> frozenset[object]:
    methods = [getattr(value, "fget", value) for table in class_tables(cls) for value in table.values()]
    functions = [inspect.unwrap(method) for method in methods if inspect.isfunction(method)]
    codes = [code for each in filter(inspect.isfunction, functions) for code in (each.__code__, *inner_code(each))]
    return frozenset(name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str))


def _is_bare_norm(layer: nn.Module, kind: str) -> bool:
    """Nothing casts or unpacks its weights, which may be wider than the block's inputs. Its own code is traced."""
    has_plain_weights = all(type(weight) in PLAIN_TENSORS for weight in layer.parameters())
    return kind.endswith("Norm") and has_plain_weights and not hasattr(layer, "weight_function")


def _is_classes_own(code: Any, cls: type) -> bool:
    """Whether ComfyUI, torch or the pack that defines the class wrote this method or property."""
    return is_stock(code) or pack_of(code) == (pack_of(cls) or False)


def _replaced_by(function: Any) -> str:
    return "one of ComfyUI's nodes" if is_stock(function) else "another pack"


def _visible_from_outside(layer: nn.Module, *, has_stand_in: bool) -> dict[str, Spec]:
    """What a block may ask of a layer that the worker replaces with one of its own, to choose how it multiplies."""
    is_comfyuis = type(layer).__module__.startswith("comfy.")
    own = {key: value for key, value in vars(layer).items() if is_comfyuis and type(value) in (bool, str)}
    visible = {key: encode_or_opaque(value) for key, value in own.items() if is_setting(key)}
    if has_stand_in and isinstance(weight := getattr(layer, "weight", None), torch.Tensor):
        visible["weight"] = WEIGHT, encode_or_opaque(host.weight_facts(weight))
    return visible


def _packed_layers(
    module: nn.Module, dtype: torch.dtype, device: torch.device, packs: Callable[[Packing], bool]
) -> dict[nn.Module, PackedLayer]:
    layers = (packed_layer(part, dtype, device) for part in module.modules() if layer_kind(part) == "Linear")
    known = [each for each in layers if each is not None]
    # All or none, so that it makes no difference to the artifact which layers a LoRA touches.
    if any(each.packing is None and is_patched(each.layer) for each in known):
        return {}
    return {each.layer: each for each in known if each.packing is not None and packs(each.packing)}


class Block:
    def __init__(
        self,
        module: nn.Module,
        dtype: torch.dtype,
        device: torch.device,
        forward: Forward | None = None,
        packs: Packs = None,
    ) -> None:
        """`dtype` and `device` are those of its inputs, by which some layers choose how they multiply.

        `forward` is what Kiln is called in place of. Whatever has wrapped the module since runs around Kiln.
        `packs` tells which quantised layers may give the artifact their packed tensors. Without it, none does.
        """
        self.forward = forward or module.forward
        self._root = module
        self._snapshot = Snapshot(module)
        self.weights = Weights(dtype, device)
        self.attributes: dict[str, dict[str, Spec]] = {}
        """By the dotted path of their module."""
        self.modules: set[str] = set()
        """The names of those that define its classes."""
        self.casts: Casts = {}
        self._adapters: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {}
        self.live = LiveBlock(module, self._adapters)
        self.obstacle: str | None = None
        """Why it cannot be compiled as a whole."""
        self._packed = _packed_layers(module, dtype, device, packs) if packs else {}
        self._widens_one_by_one = packs is not None and packs(Packing(UNPACKED))
        try:
            self.skeleton = self._describe(module, "")
        except Uncompilable as reason:
            self.obstacle, self.skeleton = str(reason), {}
        self.digest = digest(self.skeleton)

    @property
    def calls_back(self) -> bool:
        """Whether its artifact must call Python, as far as that can be told without a trace."""
        return bool(self._adapters or self.weights.opaque_layers) or host.has_own_attention(self._root)

    def resume(self) -> bool:
        """Whether it can serve another run. Class patches and the ways in which layers multiply need a new look."""
        return self.obstacle is None and not self._adapters and self._snapshot.holds() and self.weights.resume()

    def is_current(self, dtype: torch.dtype, device: torch.device, is_unchanged: bool = False) -> bool:
        """`is_unchanged` if no code that could change the module has run since this was last asked."""
        is_same_call = dtype == self.weights.dtype and device == self.weights.device
        if not (is_same_call and (is_unchanged or self._snapshot.holds())):
            return False
        return not self._packed or all(each.holds() for each in self._packed.values())

    @property
    def changes_with_a_lora(self) -> bool:
        """Whether a LoRA would have its layers unpacked outside the artifact, which takes another one."""
        return not all(each.merges_patches for each in self._packed.values())

    def cast_as(self, casts: Casts) -> None:
        self.casts = casts
        self.weights.cast_as({self._root.get_submodule(path): dtypes for path, dtypes in casts.items()})

    def _describe(self, module: nn.Module, path: str) -> dict[str, Any]:
        forward = self.forward if module is self._root else unswapped(module.forward)
        hooks = host.bypass_hooks(module, forward)
        self._require_untouched(module, None if hooks else forward)
        if hooks and not host.only_add_to_result(hooks):
            return self._describe_as_opaque(module, Uncompilable("a bypass LoRA changes the input of a layer"))
        description = self._describe_module(module, path)
        self.attributes[path] = description.get("attributes", {})
        # An opaque layer is called with its hooks.
        if hooks and "opaque" not in description:
            self._adapters[path] = host.as_addition(hooks, forward)
            description["adapted"] = True
        return description

    def _describe_module(self, module: nn.Module, path: str) -> dict[str, Any]:
        cls: type = type(module)
        if packed := self._packed.get(module):
            self.weights.add_packed(packed)
            return {**packed.description(), "attributes": _visible_from_outside(module, has_stand_in=True)}
        kind = layer_kind(module)
        if self._widens_one_by_one and kind == "Linear" and module is not self._root and host.is_paged_in_fp8(module):
            # As inputs of the artifact, all of the block's weights would exist in 16 bits at once.
            return self._call_from_artifact(module, is_exact=not may_multiply_its_own_way(module, kind))
        try:
            name = reference(host.equivalent_class(cls))
        except Uncompilable:
            if kind:
                return self._describe_as_plain_layer(module, kind)
            raise
        is_from_pack = is_pack_module(name[0])
        if kind and ((is_from_pack and not _is_bare_norm(module, kind)) or may_multiply_its_own_way(module, kind)):
            return self._describe_as_plain_layer(module, kind)
        if not _is_classes_own(forward := type(module).forward, cls):
            raise Uncompilable(f"another pack replaced {cls.__name__}.forward{blame(forward)}")
        if host.does_nothing(module):
            return self._describe_module(nn.Identity().eval(), path)

        self.modules.add(name[0])
        own = {key: value for key, value in vars(module).items() if is_setting(key)} | host.equivalent_settings(module)
        settings = {key: table[key] for table in class_tables(cls) for key in class_settings(table)} | own
        loose = {key: value for key, value in own.items() if torch.is_tensor(value) and self._may_read(key)}
        # Under dynamic VRAM a missing bias is a plain attribute, and otherwise an empty parameter.
        lacks_bias = bool(kind) and "bias" in settings and settings["bias"] is None
        if lacks_bias:
            del settings["bias"]
        tensors = []
        for table_name, entries in (("_parameters", module._parameters), ("_buffers", module._buffers), ("", loose)):
            for key, tensor in entries.items():
                tensors.append((table_name or "__dict__", key, tensor is not None))
                if tensor is not None:
                    self.weights.add(module, entries if table_name else vars(module), key)
        if lacks_bias:
            tensors.append(("_parameters", "bias", False))
        return {
            "class": name,
            "attributes": {
                key: OPAQUE if _is_unused_number(cls, key) else encode_or_opaque(value)
                for key, value in settings.items()
                if key not in loose and not is_own_method(module, key, value)
            },
            "tensors": tensors,
            "children": [
                (key, None if child is None else self._describe(child, f"{path}.{key}".lstrip(".")))
                for key, child in module._modules.items()
            ],
        }

    def _may_read(self, name: str) -> bool:
        """A tensor that the block's code does not name was left by other code, and is no input of the artifact."""
        classes: set[type] = set(map(type, self._root.modules()))
        return any(name in _names_in_code(cls) for cls in classes)

    def _describe_as_plain_layer(self, layer: nn.Module, kind: str) -> dict[str, Any]:
        try:
            self.weights.add_captured(layer, kind)
        except Uncompilable as reason:
            return self._describe_as_opaque(layer, reason)
        plain = host.plain_layer_class(kind)
        wanted = (*getattr(plain, "__constants__", ()), "training", "_reversed_padding_repeated_twice")
        return {
            "class": reference(plain),
            "attributes": {
                **_visible_from_outside(
                    layer, has_stand_in=not computes_as_plain(type(getattr(layer, "weight", None)))
                ),
                **{key: encode_or_opaque(vars(layer)[key]) for key in wanted if key in vars(layer)},
            },
            "tensors": [("_parameters", key, key in weight_names(layer)) for key in ("weight", "bias")],
            "children": [],
        }

    def _describe_as_opaque(self, layer: nn.Module, reason: Uncompilable) -> dict[str, Any]:
        """Only a linear layer within a block can be called from its artifact. Any other raises `reason`."""
        if layer_kind(layer) != "Linear" or layer is self._root:
            raise reason
        return self._call_from_artifact(layer, is_exact=False)

    def _call_from_artifact(self, layer: nn.Module, *, is_exact: bool) -> dict[str, Any]:
        self.weights.opaque_layers.append(layer)
        self.weights.has_inexact_layers |= not is_exact
        return {
            "is_exact": is_exact,
            "opaque": [layer.in_features, layer.out_features],
            "has": weight_names(layer),
            "attributes": _visible_from_outside(layer, has_stand_in=True),
        }

    def _require_untouched(self, module: nn.Module, forward: Forward | None) -> None:
        """`forward` is None if it has been accounted for."""
        name = type(module).__name__
        if module is not self._root and (module._forward_hooks or module._forward_pre_hooks):
            hook = next(iter((module._forward_hooks or module._forward_pre_hooks).values()))
            raise Uncompilable(f"a hook is registered on its {name}{blame(hook)}")
        for table in class_tables(type(module)):
            for key in table.keys() & {*vars(module), *module._parameters, *module._buffers, *module._modules}:
                # The worker's copy of the class would hand out the attribute itself.
                if hasattr(table[key], "__set__") and not _is_classes_own(table[key], type(module)):
                    raise Uncompilable(f"another pack replaced {name}.{key}{blame(table[key])}")
        for key, value in {**vars(module), "forward": forward}.items():
            if key == "forward" and forward is None:
                continue
            if callable(getattr(type(module), key, None)) and not is_own_method(module, key, unswapped(value)):
                where = f"its {key}" if module is self._root else f"{key} on its {name}"
                raise Uncompilable(f"{_replaced_by(unswapped(value))} replaced {where}{blame(unswapped(value))}")
