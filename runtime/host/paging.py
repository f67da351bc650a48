"""Dynamic VRAM: the pages that hold a model's weights, and fetching a block's weights in one request."""

import sys
from collections.abc import Iterable, Sequence
from operator import getitem
from typing import Any

import comfy.model_management
import torch
from torch import nn

from .streams import CopyStream

_PAGE_ALIGNMENT = 512
_LOWVRAM_PATCHES = ("weight_lowvram_function", "bias_lowvram_function")


def _library() -> Any:
    return sys.modules["comfy_aimdo.model_vbar"]


def has_dynamic_vram() -> bool:
    return bool(getattr(sys.modules.get("comfy.memory_management"), "aimdo_enabled", False))


def is_on_pages(layer: nn.Module) -> bool:
    """Whether its weights, with their LoRAs, were on the card when it was last used. They may have left since."""
    own = vars(layer)
    return "_v" in own and own.get("_v_signature") is not None


def paged_place(layer: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """The table and key of the view of its pages that is the weight or bias of a layer that `is_on_pages`."""
    return vars(layer), f"_v_{name}"


class Residence:
    """Pins the pages of many layers at once, with one request for each stretch of neighbours.

    The pages' signature changes when any was evicted. Only then is each layer asked whether it is still whole.
    """

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._tables = [vars(layer) for layer in layers]
        self._places = [own["_v"] for own in self._tables]
        self._spans: list[tuple[Any, int, int]] = []
        for owner, start, size in sorted(self._places, key=lambda place: place[1]):
            if self._spans and self._spans[-1][0] is owner and start - sum(self._spans[-1][1:]) < _PAGE_ALIGNMENT:
                _, first, _ = self._spans.pop()
                start, size = first, start + size - first
            self._spans.append((owner, start, size))
        self._signatures: list[bytes] = []
        self._pinned: list[tuple[Any, int, int]] = []

    def pin(self) -> bool:
        """Whether all are on the card as ComfyUI would hand them out. If so, they stay until `unpin`."""
        count = len(self._tables)
        try:
            if list(map(getitem, self._tables, ("_v",) * count)) != self._places:
                return False
        except KeyError:
            return False
        # ComfyUI clears a layer's signature when its LoRAs change.
        if None in map(getitem, self._tables, ("_v_signature",) * count):
            return False
        signatures = []
        for span in self._spans:
            if (signature := span[0].fault(*span[1:])) is None:
                break
            self._pinned.append(span)
            signatures.append(bytes(signature))
        else:
            if signatures == self._signatures or all(map(_is_whole, self._tables)):
                self._signatures = signatures
                return True
        self.unpin()
        return False

    def unpin(self) -> None:
        while self._pinned:
            owner, start, size = self._pinned.pop()
            owner.unpin(start, size)


def _is_whole(own: dict[str, Any]) -> bool:
    library = _library()
    if (signature := library.vbar_fault(own["_v"])) is None:
        return False
    library.vbar_unpin(own["_v"])
    return bool(library.vbar_signature_compare(signature, own["_v_signature"]))


def is_prefetched(layer: nn.Module) -> bool:
    return "_prefetch" in vars(layer)


def is_patched_in_buffer(layer: nn.Module) -> bool:
    """Whether it is prefetched into a buffer that ComfyUI patches in place, each time that it is asked for weights."""
    own = vars(layer)
    is_streamed = "_prefetch" in own and own["_prefetch"]["signature"] is None
    return is_streamed and any(map(own.get, ("weight_function", "bias_function", *_LOWVRAM_PATCHES)))


def can_fetch(device: torch.device) -> bool:
    return "comfy.model_prefetch" in sys.modules and not comfy.model_management.is_device_cpu(device)


class Fetch:
    """Paged layers that ComfyUI's prefetch brings in for Kiln. The host never waits for them.

    Until `claim`, the streamed ones look to other code as if they were not prefetched, so nothing patches them twice.
    Nor does the compute stream wait for them until then, or a check of the block before would wait too.
    """

    def __init__(self, layers: Sequence[nn.Module], device: torch.device) -> None:
        self.layers, self._stream = layers, CopyStream(device)
        queue = [None, nn.ModuleList(layers), None]
        tables = list(map(vars, layers))
        try:
            with self._stream.in_comfyuis_place(), self._stream.unawaited():
                sys.modules["comfy.model_prefetch"].prefetch_queue_pop(queue, device, queue[1])
        except BaseException:
            self._records = [(own, own["_prefetch"]) for own in tables if "_prefetch" in own]
            self.release()
            raise
        self._records = [(own, own["_prefetch"]) for own in tables]
        self.streamed = [own for own, record in self._records if record["signature"] is None]
        for own in self.streamed:
            del own["_prefetch"]
        # Other code may use a layer that is arriving on its pages at any time.
        if any(record["signature"] is not None and not record["resident"] for _, record in self._records):
            self._stream.await_copies()

    @property
    def is_over(self) -> bool:
        """Whether ComfyUI has cleaned up after the block, since it was claimed."""
        return not any(own.get("_prefetch") is record for own, record in self._records)

    def claim(self) -> None:
        if self.streamed:
            self._stream.await_copies()
        for own, record in self._records:
            own["_prefetch"] = record

    def release(self) -> None:
        """Once the kernels that read the weights are queued."""
        for own, record in self._records:
            # ComfyUI may have cleaned up already, after a block that it had prefetched itself.
            is_attached = own.get("_prefetch") is record
            if is_attached:
                del own["_prefetch"]
            if is_attached and record["signature"] is not None:
                _library().vbar_unpin(own["_v"])
            for patch in filter(None, map(own.get, _LOWVRAM_PATCHES)):
                patch.clear_prepared()
        self._stream.release()


def forget_streamed(layers: Iterable[nn.Module]) -> None:
    """Undo the prefetch of layers that are `is_patched_in_buffer`. They have no pages to unpin."""
    for own in map(vars, layers):
        del own["_prefetch"]
