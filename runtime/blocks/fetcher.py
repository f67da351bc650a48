"""Brings in the weights of paged blocks for one run, each while the block before it computes."""

import torch
from torch import nn

from .. import host

Layers = tuple[nn.Module, ...]


class Fetcher:
    """It learns the order of the streamed blocks from the last step."""

    def __init__(self) -> None:
        self._after: dict[Layers, tuple[Layers, torch.device]] = {}
        self._last: Layers = ()
        self._ahead: host.Fetch | None = None
        self._refills: list[host.Fetch] = []

    def claim(self, layers: Layers, device: torch.device) -> host.Fetch | None:
        """Prefetch those that ComfyUI has not. The caller releases the fetch."""
        fetch, self._ahead = self._ahead, None
        if fetch is None or fetch.layers != layers:
            if fetch is not None:
                fetch.release()
            missing = tuple(layer for layer in layers if not host.is_prefetched(layer))
            fetch = host.Fetch(missing, device) if missing else None
        if fetch is None:
            return None
        if fetch.streamed and fetch.layers == layers:
            self._after[self._last], self._last = (layers, device), layers
        fetch.claim()
        return fetch

    def look_ahead(self) -> None:
        """Call it once a block's kernels are queued, and before the host waits for them."""
        # It is learned again if the block comes, so a wrong guess is made once.
        if self._ahead is None and (coming := self._after.pop(self._last, None)):
            layers, device = coming
            if not any(map(host.is_prefetched, layers)):
                self._ahead = host.Fetch(layers, device)

    def refill(self, layers: Layers, device: torch.device) -> None:
        """Give prefetched layers, whose buffers have been patched, new ones for the rest of their block."""
        # Each holds a stream and its buffer, and torch has only 32 streams to share with ComfyUI.
        for over in [each for each in self._refills if each.is_over]:
            self._refills.remove(over)
            over.release()
        host.forget_streamed(layers)
        self._refills.append(fetch := host.Fetch(layers, device))
        fetch.claim()

    def end_step(self) -> None:
        fetches = [*self._refills, *filter(None, [self._ahead])]
        self._refills, self._ahead, self._last = [], None, ()
        for fetch in fetches:
            fetch.release()
