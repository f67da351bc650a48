"""What every backend provides. Caching, guards and supervision live outside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

Handle = dict[str, Any]
"""What `build` tells `load`, as JSON. It names files relative to the artifact's folder."""

Program = Callable[[list["torch.Tensor"]], Sequence["torch.Tensor"]]
"""Takes contiguous tensors of the shapes it was built for and never writes to them; it may empty the list.
Returns contiguous tensors that no later call will overwrite while the caller holds them."""


@dataclass(frozen=True)
class Missing:
    """Something a build needs and this machine lacks."""

    what: str
    fix: str
    """The command or step that installs it for this interpreter."""


class Backend(Protocol):
    """No method starts a process or imports a compiler."""

    def recipes(self, device: torch.device) -> Sequence[str]:
        """The ways to build for `device`, best first. Empty when the backend cannot serve it."""

    def probe(self, device: torch.device, recipe: str) -> list[Missing]:
        """What stands in the way of building. Loading an artifact needs none of it."""

    def toolchain(self, device: torch.device) -> str:
        """Text that changes when a compiler is installed, replaced or updated, so that old failures are retried."""

    def key_parts(self, device: torch.device) -> dict[str, str]:
        """Whatever about the backend and the hardware decides whether an artifact can run here."""

    def load(self, folder: Path, handle: Handle, device: torch.device) -> Program:
        """Open an artifact. `folder` is a private copy that lasts as long as the process."""

    def release_memory(self) -> None:
        """Give back the buffers kept between calls."""


class Builder(Protocol):
    def __call__(
        self,
        graph: torch.fx.GraphModule,
        inputs: list[torch.Tensor],
        recipe: str,
        folder: Path,
        on_stage: Callable[[str], None],
    ) -> Handle:
        """Compile an exported ATen graph, whose weights are among its inputs, into the empty `folder`."""
