"""A block's weights, taken anew for each call as ComfyUI's own layers would take them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import nn

from ...contract import Uncompilable
from ...contract.messages import STORED
from ...contract.values import PLAIN_TENSORS
from .. import host
from .capture import capture_weights, computes_as_plain, examine
from .fetcher import Fetcher, Layers
from .layout import Layout, layout_of
from .on_pages import OnPages
from .packed import PackedLayer, is_patched

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_weight_patches, _bias_patches = attrgetter("weight_function"), attrgetter("bias_function")


class Weights:
    """For calls in one dtype on one device. Filled by `Block`, in the order that the worker's skeleton expects."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._layers: dict[nn.Module, dict[str, int]] = {}
        """ComfyUI's layers, with the positions of their weight and bias."""
        self._captured: list[tuple[int, nn.Module, str, list[Layout]]] = []
        """Layers of other kinds, each with the position at which its weights are inserted among the stored ones."""
        self.packed: dict[int, PackedLayer] = {}
        """Each by the position at which its tensors are inserted."""
        self._inserted = 0
        self.opaque_layers: list[nn.Module] = []
        """Those that keep their weights to themselves, and that the artifact calls."""
        self.has_inexact_layers = False
        """Whether any of those may multiply in a lower precision."""
        self.layers_cast = False
        """Whether the last layout has ComfyUI's layers casting and patching their weights outside the artifact."""
        self._casts: Mapping[nn.Module, list[str] | None] = {}
        self._borrowed: dict[nn.Module, dict[str, int]] = {}
        """The layers whose weights come through ComfyUI's cast in the last layout."""
        self._layout: tuple[Layout, ...] = ()
        self._guards: Any = None
        self._patched = self._is_direct = False
        self._paged: list[nn.Module] = []
        self._fetched: Layers = ()
        """The paged layers whose weights the artifact takes."""
        self._is_offloaded = False
        """Whether a layer that is not paged has its weights on another device."""
        self._on_pages: OnPages | None = None
        self.spent: tuple[Fetcher, Layers] | None = None
        """The prefetched layers whose buffers the last `take` has patched. Whoever is done with the call clears it."""
        self.are_resident = True
        """Whether what the last `take` gave stays on the device as it is, and was not made for that call."""

    def add(self, module: nn.Module, table: dict[str, Any], name: str) -> None:
        if name in ("weight", "bias") and hasattr(module, "weight_function"):
            self._layers.setdefault(module, {})[name] = len(self._names)
        self._tables.append(table)
        self._names.append(name)

    def add_captured(self, layer: nn.Module, kind: str) -> None:
        """Raises Uncompilable unless it is an ordinary layer with an unusual way to its weights."""
        layouts = examine(layer, kind, self.dtype, self.device)
        self._captured.append((self._insert(len(layouts)), layer, kind, layouts))

    def add_packed(self, layer: PackedLayer) -> None:
        self.packed[self._insert(len(layer.layouts()))] = layer

    def _insert(self, count: int) -> int:
        self._inserted += count
        return len(self._names) + self._inserted - count

    @property
    def has_rounding_layers(self) -> bool:
        return self.has_inexact_layers or any(
            each.packing and each.packing.rounds_input for each in self.packed.values()
        )

    def cast_as(self, casts: Mapping[nn.Module, list[str] | None]) -> None:
        """Follow what a trace found about the layers that do not ask for their weights in the inputs' dtype."""
        self._casts, self._guards = casts, None

    def resume(self) -> bool:
        """Whether they can be taken in another run, whose layout is then worked out anew."""
        self._guards = None
        return not (self._inserted or self.opaque_layers) and all(map(torch.is_tensor, self._stored()))

    def layout(self) -> tuple[Layout, ...]:
        """What `take` would give now, without moving or patching anything. The same object while nothing changes."""
        stored = self._stored()
        patched = any(map(_weight_patches, self._layers)) or any(map(_bias_patches, self._layers))
        if self._guards is None or patched != self._patched or not self._guards.check(*stored):
            self._work_out_layout(stored, patched)
        return self._layout

    def take(self, after_use: list[Callable[[], None]], fetcher: Fetcher | None = None) -> list[torch.Tensor]:
        """Contiguous tensors of the last layout. The caller runs `after_use` when done with them, even on an error.

        Without a `fetcher`, call it within `looking`. With one, `refill` before eager asks for them again.
        """
        self.are_resident = True
        if self._is_direct and not self._paged:
            return self._stored()
        if fetcher is None:
            return self._take_each(after_use)
        self.refill()
        if spent := tuple(filter(host.is_patched_in_buffer, self._paged)):
            self.spent = fetcher, spent
        if self._is_direct:
            return self._stored()
        if self._on_pages is not None and (tensors := self._on_pages.take(after_use)) is not None:
            return tensors
        if self._fetched and (fetch := fetcher.claim(self._fetched, self.device)) is not None:
            after_use.append(fetch.release)
        if not self._is_offloaded:
            return self._take_each(after_use)
        stream = host.CopyStream(self.device)
        after_use.append(stream.release)
        return self._take_each(after_use, stream)

    def page_in(self) -> None:
        """Dynamic VRAM hands out a LoRA's exact result once, and from then on its copy rounded to the stored type."""
        with self.looking():
            # A layer that the artifact calls would give eager the exact result, and the artifact the rounded one.
            for layer in filter(host.is_paged, [*self._borrowed, *filter(is_patched, self.opaque_layers)]):
                _, give_back = host.borrow_weights(layer, *self._dtypes(layer), self.device, is_on_own_stream=False)
                if give_back is not None:
                    give_back()

    def looking(self) -> AbstractContextManager[None]:
        """Goes around a use of the weights that another will follow, so that a patch is applied only once."""
        self.refill()
        return host.sparing_streamed_weights(self._paged) if self._paged else nullcontext()

    def refill(self) -> None:
        """The buffers that ComfyUI had prefetched have their patches now, and eager would apply them again."""
        if self.spent is not None:
            (fetcher, layers), self.spent = self.spent, None
            fetcher.refill(layers, self.device)

    def _take_each(
        self, after_use: list[Callable[[], None]], stream: host.CopyStream | None = None
    ) -> list[torch.Tensor]:
        tensors, device = self._stored(), self.device
        with stream.in_comfyuis_place() if stream else nullcontext():
            for layer, places in self._borrowed.items():
                dtypes = self._dtypes(layer)
                borrowed, give_back = host.borrow_weights(layer, *dtypes, device, is_on_own_stream=bool(stream))
                if give_back is not None:
                    after_use.append(give_back)
                for name, position in places.items():
                    tensors[position] = borrowed[name == "bias"]
        inserted = {at: layer.take(after_use) for at, layer in self.packed.items()}
        for position, layer, kind, _ in self._captured:
            # A norm without weights has the position of the next layer.
            inserted.setdefault(position, []).extend(capture_weights(layer, kind, self._captured_dtype(layer), device))
        for position in sorted(inserted):
            tensors[position:position] = inserted[position]
        if tuple(map(layout_of, tensors)) != self._layout:
            raise Uncompilable("a patch changes the shape or type of a weight")
        is_made_for_call = self._patched or self._captured or self._is_offloaded or (self._borrowed and not self.packed)
        self.are_resident = not is_made_for_call and all(map(host.is_on_pages, self._paged))
        self.are_resident &= all(
            host.is_paged(each.layer) or each.layer.weight.device == device for each in self.packed.values()
        )
        return [_plain_on(device, tensor) for tensor in tensors]

    def _dtypes(self, layer: Any) -> tuple[torch.dtype, torch.dtype]:
        """Of its weight and its bias."""
        if not (names := self._casts.get(layer)):
            return self.dtype, self.dtype
        stored = layer.weight, layer.weight if layer.bias is None else layer.bias
        weight, bias = (
            t.dtype if name == STORED else getattr(torch, name) for t, name in zip(stored, names, strict=True)
        )
        return weight, bias

    def _captured_dtype(self, layer: nn.Module) -> torch.dtype:
        """That of its input. How it stores its weights says nothing."""
        return self.dtype if STORED in (self._casts.get(layer) or ()) else self._dtypes(layer)[0]

    def _other_layers(self) -> list[nn.Module]:
        return [*(layer for _, layer, *_ in self._captured), *(each.layer for each in self.packed.values())]

    def _stored(self) -> list[Any]:
        return list(map(getitem, self._tables, self._names))

    def _work_out_layout(self, stored: list[torch.Tensor], patched: bool) -> None:
        for tensor in stored:
            if type(tensor) not in PLAIN_TENSORS and not _only_carries_notes(tensor):
                raise Uncompilable(f"its weights are of the unknown type {type(tensor).__name__}")
        self.layers_cast = (
            patched
            or any(map(host.is_paged, self._layers))
            or any(tensor.device != self.device for tensor in stored)
            or (any(tensor.dtype in _FP8 for tensor in stored) and not host.compiles_fp8(self.device))
        )
        layers = self._layers.items() if self.layers_cast else ()
        self._borrowed = {layer: places for layer, places in layers if self._casts.get(layer, ()) is not None}
        layout: list[Layout] = list(map(layout_of, stored))
        for layer, places in self._borrowed.items():
            for name, position in places.items():
                layout[position] = stored[position].shape, self._dtypes(layer)[name == "bias"]
        inserted = {at: layer.layouts() for at, layer in self.packed.items()}
        for position, layer, _, layouts in self._captured:
            inserted.setdefault(position, []).extend((shape, self._captured_dtype(layer)) for shape, _ in layouts)
        for position in sorted(inserted):
            layout[position:position] = inserted[position]
        everyone = [*self._layers, *self._other_layers(), *self.opaque_layers]
        self._paged = list(filter(host.is_paged, everyone))
        self._layout, self._patched = tuple(layout), patched
        are_ready = all(type(tensor) in PLAIN_TENSORS and tensor.is_contiguous() for tensor in stored)
        self._is_direct = are_ready and not (self.layers_cast or self._inserted)
        self._guards = host.tensor_guards(stored)
        self._sort_by_whereabouts(stored)

    def _sort_by_whereabouts(self, stored: list[torch.Tensor]) -> None:
        borrowed, device = self._borrowed, self.device
        away = [
            layer for layer, places in borrowed.items() if any(stored[at].device != device for at in places.values())
        ]
        paged = list(filter(host.is_paged, away))
        self._fetched = (*paged, *filter(host.is_paged, self._other_layers())) if host.can_fetch(device) else ()
        self._is_offloaded = len(away) > len(paged)
        self._on_pages = None
        if paged and not (self._patched or self._inserted or self._is_offloaded):
            places = list(zip(self._tables, self._names, strict=True))
            for layer in paged:
                for name, position in borrowed[layer].items():
                    places[position] = host.paged_place(layer, name)
            on_card = [at for layer in borrowed.keys() - paged for at in borrowed[layer].values()]
            self._on_pages = OnPages(paged, places, on_card, self._layout, device)


def _only_carries_notes(tensor: torch.Tensor) -> bool:
    """A loader for a packed format may leave its tensor type on the small weights that it does not pack."""
    return tensor.is_floating_point() and computes_as_plain(type(tensor)) and tensor.shape == tensor.size()


def _plain_on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) not in PLAIN_TENSORS:
        tensor = tensor.as_subclass(torch.Tensor)
    return (tensor if tensor.device == device else tensor.to(device)).contiguous()
