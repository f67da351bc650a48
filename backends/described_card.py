"""Answers torch's questions about the card from a description, for work on fake tensors that must not touch it."""

import contextlib
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from ..contract.card import Card

_FIRST_WITH_BF16 = 8


@contextlib.contextmanager
def answering_for(card: Card, index: int) -> Iterator[None]:
    """`torch.cuda.is_available` is left alone: fake tensors open the device whenever it says yes."""
    properties = SimpleNamespace(**card)
    answers = {
        "get_device_properties": properties,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_name": properties.name,
        "is_bf16_supported": properties.major >= _FIRST_WITH_BF16,
        "current_device": index,
        "mem_get_info": (properties.total_memory, properties.total_memory),
        "memory_stats": {"active_bytes.all.current": 0, "reserved_bytes.all.current": 0},
    }
    with contextlib.ExitStack() as patches:
        for name, answer in answers.items():
            patches.enter_context(mock.patch.object(torch.cuda, name, partial(_always, answer)))
        if properties.major >= _FIRST_WITH_BF16:
            select = partial(_select_as_for_fp16, torch._C._select_conv_backend)
            patches.enter_context(mock.patch.object(torch._C, "_select_conv_backend", select))
        yield


def _always(answer: object, *_: object, **__: object) -> object:
    return answer


def _select_as_for_fp16(select: Any, *args: Any, **kwargs: Any) -> Any:
    """With no card to ask, torch denies cuDNN a convolution in bf16, and then predicts the wrong strides for it."""

    def as_fp16(value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == torch.bfloat16):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=torch.float16, device=value.device)

    return select(*map(as_fp16, args), **{name: as_fp16(value) for name, value in kwargs.items()})
