"""The memory in which artifacts keep their intermediate values."""

import torch

from ...system.pages import map_pages


class Workspace:
    def __init__(self) -> None:
        self._host: torch.Tensor | None = None
        self._peaks: dict[str, int] = {}

    def take(self, size: int, device: torch.device) -> torch.Tensor:
        """At least `size` bytes, good until the next call."""
        self._peaks[device.type] = max(size, self.peak_bytes(device))
        if device.type != "cpu":
            return torch.empty(size, dtype=torch.uint8, device=device)  # torch's allocator caches it
        # Faulting in fresh pages on every call would cost a fifth of a block's time.
        host = self._host
        if host is None or len(host) < size:
            host = self._host = torch.frombuffer(map_pages(size), dtype=torch.uint8)
        return host

    def peak_bytes(self, device: torch.device) -> int:
        return self._peaks.get(device.type, 0)

    def release(self) -> None:
        self._host = None


WORKSPACE = Workspace()
