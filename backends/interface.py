"""What every backend provides. Caching, guards and supervision live outside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    import torch

Handle = dict[str, Any]
"""What `build` tells `load`, as JSON. It names files relative to the artifact's folder."""

Program = Callable[[list["torch.Tensor"]], Sequence["torch.Tensor"]]
"""Takes contiguous tensors of shapes that it was built for and never writes to them; it may empty the list.
Returns contiguous tensors that no later call will overwrite while the caller holds them."""


@dataclass(frozen=True)
class Missing:
    """Something a build needs and this machine lacks."""

    what: str
    fix: str
    """The commands or steps that install it for this interpreter, one on each line."""


@dataclass(frozen=True)
class Recipe:
    """One rung of a backend's ladder."""

    name: str
    flags: tuple[str, ...] = ()
    """The compiler flags that a build can do without. `kiln bisect` removes them one by one."""
    share: float = 1.0
    """Its part of the time budget, weighed against the rungs below it."""
    dynamic: bool = True
    """Whether it takes a graph with symbolic sizes."""
    tuning: tuple[str, ...] = ()
    """Further flags for `effort=high`."""
    calls_back: bool = True
    """Whether its artifacts can call ops that are Python: those named `kiln::opaque_*`, and comfy_kitchen's."""
    replayable: bool = False
    """Whether its artifacts do nothing but launch kernels on torch's current stream, as a CUDA graph requires."""
    builds_without_card: bool = False
    """Whether it can build for an NVIDIA card from fake tensors and `Build.card`, in a process that sees no GPU."""
    any_batch: bool = False
    """Whether it takes a graph whose symbolic sizes may be 1, and records every assumption that they are not."""


@dataclass(frozen=True)
class Build:
    """One attempt to compile a graph."""

    program: torch.export.ExportedProgram
    """ATen ops and `kiln::attention`, from tensors to a tuple of tensors. Weights are inputs, and there are no
    constants. Sizes may be symbolic: a builder that assumes more about them records it in their ShapeEnv."""
    inputs: list[torch.Tensor]
    """Examples, which are real unless the recipe `builds_without_card`. A builder leaves their values alone."""
    recipe: str
    flags: Sequence[str]
    """The recipe's flags and the owner's."""
    folder: Path
    """Empty. What is left here is the artifact."""
    on_stage: Callable[[str], None]
    """Takes a stage such as "compile", or a stage and the compiler's current pass: "compile: canonicalize"."""
    target: str | None = None
    """Hardware to cross-compile for, in place of the examples' device."""
    card: dict[str, Any] | None = None
    """The properties of the card that fake examples claim to be on. Without it, one that is typical of `target`."""


class Backend(Protocol):
    """No method starts a process or imports a compiler, and all work where the backend is not installed."""

    def recipes(self, device: torch.device, target: str | None = None) -> Sequence[Recipe]:
        """The ways to build, fastest first; the last has no flags. Raises UnsupportedError if there is none."""

    def probe(self, device: torch.device, recipe: str) -> list[Missing]:
        """What stands in the way of building."""

    def toolchain(self, device: torch.device) -> str:
        """Text that changes when a compiler is installed, replaced or updated, so that old failures are retried."""

    def key_parts(self, device: torch.device, target: str | None = None) -> dict[str, str]:
        """Whatever about the backend and the hardware decides whether an artifact can run there."""

    def load(self, folder: Path, handle: Handle, device: torch.device) -> Program:
        """Open an artifact. `folder` is a private copy that lasts until the program's first call has returned."""

    def workspace_bytes(self, device: torch.device) -> int:
        """Device memory that artifacts use beyond their tensors, for ComfyUI's memory planning."""

    def release_memory(self) -> None:
        """Give back the buffers kept between calls."""


@runtime_checkable
class Advising(Protocol):
    """A backend may be this too."""

    def advice(self, device: torch.device) -> list[Missing]:
        """What should be mended, and yet is no reason to leave builds untried. The doctor shows it."""


@runtime_checkable
class Drafting(Protocol):
    """A backend may be this too."""

    def draft(self, device: torch.device) -> Recipe | None:
        """A recipe that builds in a fraction of the time, and whose code is seldom slower than eager.

        Its artifacts serve a sampler that waits, until those of the ladder are there. They are never timed, and a
        builder that raises for a graph only makes the sampler wait for the ladder.
        """


class UnsupportedError(Exception):
    """The backend cannot serve this device or target. The text tells users why."""


Builder = Callable[[Build], Handle]
