"""Finds a model's heavy blocks from the shape of its module tree alone."""

import inspect
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from torch import nn

from ..subjects import Subject
from .call import parameter_names
from .capture import layer_kind
from .swap import unswapped

LEAST_WEIGHTS = 1 << 16
"""Below this many weights, a call is too short to gain anything."""
_LEAST_WEIGHTS_ON_PIXELS = 1 << 14
_MANY_BLOCKS = 4


def _is_stack(module: nn.Module) -> bool:
    """A list of blocks. ControlNets and patches act between its members, so Python must keep running it."""
    # One that hands further arguments to its members, as a UNet's stages do.
    cls: type = type(module)
    if isinstance(module, nn.Sequential) and len(parameter_names(cls)) > 1:
        return True
    members = list(module.children()) if isinstance(module, (nn.Sequential, nn.ModuleList)) else []
    composite = [member for member in members if member._modules]
    if len(composite) == len(members):
        return bool(members)
    # Blocks with a layer or two among them, as in an upscaler's trunk.
    nested = sum(any(part._modules for part in member.children()) for member in composite)
    return len(set(map(type, composite))) == 1 and (nested > 1 or len(composite) >= _MANY_BLOCKS)


def _is_long_stack(module: nn.Module) -> bool:
    """Nothing acts between the members of a list of one."""
    return _is_stack(module) and not (type(module) is nn.ModuleList and len(module) == 1)


def encloses_block(region: nn.Module) -> bool:
    """Whether it is one block with the layers around it, as in the transformers of SD 1.5."""
    return any(map(_is_stack, region.modules()))


def is_lone_product(region: nn.Module) -> bool:
    """A linear layer or a convolution, at most with a dropout behind it."""
    members = region.children() if type(region) is nn.Sequential else [region]
    layers = [member for member in members if not isinstance(member, (nn.Dropout, nn.Identity))]
    return len(layers) == 1 and layer_kind(layers[0]) in ("Linear", "Conv1d", "Conv2d", "Conv3d")


def has_other_entries(region: nn.Module) -> bool:
    """Whether its model may run it through a method such as `forward_pose`, and never call its `forward`."""
    return bool(region._modules) and any(name.startswith("forward_") for name in dir(type(region)))


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def is_torch_compiled(module: nn.Module) -> bool:
    """By another node. Dynamo would trace into Kiln's dispatch, and compile again for every step."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def runs_under_dynamo(network: nn.Module) -> bool:
    """Whether another node has compiled the network, or one of its own methods."""
    methods: list[Any] = [network.forward, *filter(inspect.isfunction, vars(network).values())]
    return is_torch_compiled(network) or any(hasattr(unswapped(each), "_torchdynamo_orig_callable") for each in methods)


def _is_heavy(module: nn.Module, least: int) -> bool:
    if isinstance(module, nn.Embedding):
        return False
    return any(total >= least for total in accumulate(weight.numel() for weight in module.parameters()))


def least_weights(subject: Subject) -> int:
    return _LEAST_WEIGHTS_ON_PIXELS if subject.works_on_pixels else LEAST_WEIGHTS


def find_regions(model: nn.Module, least: int = LEAST_WEIGHTS) -> list[nn.Module]:
    """The largest heavy modules below `model` that hold no stack of several blocks."""
    return list(dict.fromkeys(_regions_below(model, least)))


class ModelTree:
    """A model's regions, for as long as the modules around them keep their classes, children and hooks."""

    def __init__(self, model: nn.Module, subject: Subject) -> None:
        is_one_block = subject.may_be_one_block and _may_be_region(model) and _is_heavy(model, least_weights(subject))
        self.regions = [model] if is_one_block else find_regions(model, least_weights(subject))
        within = {part for region in self.regions for part in region.modules()}
        self.others = [module for module in model.modules() if module is not model and module not in within]
        """Below the model, those that are in no region."""
        self.has_compiled_parts = any(map(is_torch_compiled, self.others))
        around = [model, *self.others]
        self._tables: list[dict[Any, Any]] = [
            table for each in around for table in (each._modules, each._forward_hooks, each._forward_pre_hooks)
        ]
        self._entries = list(map(dict, self._tables))
        self._modules = [*around, *self.regions]
        self._classes = list(map(type, self._modules))

    def holds(self) -> bool:
        return self._tables == self._entries and list(map(type, self._modules)) == self._classes


def _may_be_region(module: nn.Module) -> bool:
    return _is_callable(module) and not any(
        _is_long_stack(part) or is_torch_compiled(part) for part in module.modules()
    )


def _regions_below(module: nn.Module, least: int) -> Iterator[nn.Module]:
    for child in module.children():
        if is_torch_compiled(child):
            continue
        if not _may_be_region(child):
            yield from _regions_below(child, least)
        elif _is_heavy(child, least):
            yield child


def heavy_parts(region: nn.Module, least: int) -> list[nn.Module]:
    """What can still be compiled when the region as a whole cannot. Patches call layers at any depth."""
    return [part for part in region.modules() if part is not region and _is_callable(part) and _is_heavy(part, least)]
