"""Calls out of an artifact into Python: a bypass LoRA's addition, or a kitchen kernel that has no plain twin."""

import functools
import importlib
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch

from ...contract.values import Spec, decode

ADAPTER = "adapter"
"""In place of a kitchen kernel's name. The tensors are a layer's input and its plain result."""


@dataclass(frozen=True)
class LiveBlock:
    """What only the server has of a block. Paths are dotted, and lead from the block's module."""

    module: torch.nn.Module
    adapters: Mapping[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]
    """By a layer's path: from its input and its plain result to its result with the bypass LoRAs."""

    def part(self, path: str) -> Any:
        return attrgetter(path)(self.module)


CALL_BLOCK: ContextVar[LiveBlock | None] = ContextVar("live_block", default=None)
"""That of the region call under way. None in the worker, whose trial leaves adapters and chosen kernels out."""


def describe_call(name: str, arguments: Spec | str) -> str:
    """`arguments` is the spec of a kernel's keyword arguments, or the path of an adapter's layer."""
    return json.dumps([name, arguments])


_read_call = functools.lru_cache(maxsize=1024)(json.loads)


def _flat(result: Any) -> list[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else list(result)


def call_out(tensors: Sequence[torch.Tensor], call: str) -> list[torch.Tensor]:
    name, arguments = _read_call(call)
    if name != ADAPTER:
        results = _flat(getattr(importlib.import_module("comfy_kitchen"), name)(**decode(arguments, tensors)))
    elif (block := CALL_BLOCK.get()) is None:
        results = [tensors[1].clone()]
    else:
        results = [block.adapters[arguments](*tensors)]
    # The compiler reads each result as raw memory of the promised layout.
    return [result.contiguous() for result in results]


def _results_like(tensors: Sequence[torch.Tensor], call: str) -> list[torch.Tensor]:
    name, arguments = _read_call(call)
    if name == ADAPTER:
        results = [tensors[1]]
    else:
        plain = getattr(importlib.import_module("comfy_kitchen.backends.eager"), name)
        known = inspect.signature(plain).parameters
        results = _flat(plain(**{key: value for key, value in decode(arguments, tensors).items() if key in known}))
    return [result.new_empty(result.shape) for result in results]


# The pack can be imported twice in one process, under ComfyUI's name for it and under its own.
if not hasattr(torch.ops.kiln, "opaque_call"):
    torch.library.define("kiln::opaque_call", "(Tensor[] tensors, str call) -> Tensor[]")
    torch.library.impl("kiln::opaque_call", "CompositeExplicitAutograd", call_out)
    torch.library.register_fake("kiln::opaque_call", _results_like)

opaque_call = torch.ops.kiln.opaque_call.default
