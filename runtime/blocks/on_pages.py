"""The quick way to a block's weights under dynamic VRAM."""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import nn

from ...contract.values import PLAIN_TENSORS
from .. import host
from .layout import Layout, layout_of

CAST_FROM = "kiln_cast_from"
"""The attribute under which a cast weight has the stored one, for whoever writes the call down."""


class OnPages:
    """Paged weights that are on the card already, in the types that the artifact takes. No layer need be asked.

    Small layers are not paged, and lie on the card in the file's dtype. They are cast for each call, so that one
    artifact serves files of every dtype.
    """

    def __init__(
        self,
        layers: Sequence[nn.Module],
        places: Sequence[tuple[dict[str, Any], str]],
        unpaged: Sequence[int],
        layout: tuple[Layout, ...],
        device: torch.device,
    ) -> None:
        self._layers, self._layout, self._device = layers, layout, device
        self._tables, self._names = zip(*places, strict=True)
        self._residence: host.Residence | None = None
        self._guards: Any = None
        self._is_suited = True
        self._unpaged = unpaged
        self._to_cast: list[int] = []

    def take(self, after_use: list[Callable[[], None]]) -> list[torch.Tensor] | None:
        if self._residence is None and all(map(host.is_on_pages, self._layers)):
            self._residence = host.Residence(self._layers)
        if not (self._is_suited and self._residence and self._residence.pin()):
            return None
        after_use.append(self._residence.unpin)
        tensors: list[Any] = list(map(getitem, self._tables, self._names))
        if self._guards is None or not self._guards.check(*tensors):
            differing = [at for at, tensor in enumerate(tensors) if layout_of(tensor) != self._layout[at]]
            self._to_cast = [at for at in differing if at in self._unpaged and tensors[at].shape == self._layout[at][0]]
            self._is_suited = differing == self._to_cast and all(
                type(each) in PLAIN_TENSORS and each.device == self._device and each.is_contiguous() for each in tensors
            )
            self._guards = host.tensor_guards(tensors)
        if not self._is_suited:
            return None
        for at in self._to_cast:
            stored, tensors[at] = tensors[at], tensors[at].to(self._layout[at][1])
            setattr(tensors[at], CAST_FROM, stored)
        return tensors
