"""One pass through the model. Its calls are counted once its result is known to be used."""

import time
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import nn

from ...contract.comparison import all_finite
from .. import host
from ..artifacts.guards import Guards
from ..blocks.call import Call
from ..blocks.swap import Handler
from ..planning.plan import Compiled
from .flops import FlopCounter
from .tally import Tally


class Launcher(Protocol):
    """What the compiled calls of a step go through, to be replayed as graphs or written down."""

    def run(
        self, plan: Compiled, call: Call, tensors: list[torch.Tensor], are_resident: bool
    ) -> Sequence[torch.Tensor]:
        """Gives what the plan's program gives for `tensors`, which are the call's and then the block's weights."""

    def unwatched(self) -> AbstractContextManager[None]:
        """Goes around all of Kiln's own work for a call."""


class Shortcuts(Protocol):
    """Spares the host work in the steps of one run. The room `graphs` has the one that exists."""

    def begin_step(self, step: "Step", model: nn.Module, sizes: Hashable, *, is_plain: bool) -> Handler | None:
        """May set the step's launcher. If the step `is_plain`, it may give what is to run in the model's place."""

    def end_step(self, step: "Step", seconds: float) -> None: ...

    def forget(self) -> None:
        """Trust no step that was written down, since one has given NaN."""

    def end_run(self) -> str:
        """Gives how much was replayed, or what stood in the way."""


@dataclass
class Step:
    is_repeatable: bool = True
    """No other code takes part in it. Otherwise each compiled call is checked for NaN, so that none need be redone."""
    is_audit: bool = False
    """Every artifact is compared with eager, and eager's result is used."""
    is_in_eager_call: bool = False
    """Regions only pass their calls on. Set from the start in a step that is timed in eager."""
    flops: FlopCounter | None = None
    """Counts what runs outside artifacts."""
    launcher: Launcher | None = None
    call_to_compare: int | None = None
    """Counted among the compiled calls. One at unseen sizes is compared in its place. None once that is done."""
    weights_period: object = None
    """Shared by the steps between which nothing can have changed a weight."""

    compiled: list[Tally] = field(default_factory=list)
    eager: list[Tally] = field(default_factory=list)
    outermost_calls: int = 0
    """The same in eager and compiled. Steps of which a cache skips a part, or a patch repeats one, differ in it."""
    is_in_artifact: bool = False
    """It may call layers that have their own way to multiply, and those may be regions too."""
    descents: int = 0
    """How many blocks are running their own code around their parts."""
    has_unchecked_calls: bool = False
    has_moving_weights: bool = False
    """Some block's weights were streamed, patched or unpacked for its call."""
    is_replayed: bool = False
    is_spoilt: bool = False
    """An artifact was found wrong after this step had used its results."""
    comparisons: int = 0
    compared_s: float = 0.0
    waited_s: float = 0.0
    """For the device, in the checks for NaN."""
    is_steady: bool = True
    """Nothing was compared, counted or recorded in it, so its time means something."""
    launched: list[Compiled] = field(default_factory=list)
    """Since the device was last known to be sound. A GPU reports a fault some calls after the one that caused it."""
    sound_code: set[Guards] = field(default_factory=set)
    """Whose code guards have held. Only other code could change that within a step."""
    surroundings: host.Surroundings | None = None
    """As the first compiled call found them, which is after the wrappers around the model have had their say."""

    def check_finite(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Tells whether they are free of NaN and infinity, and notes how long the device took to get there."""
        started = time.perf_counter()
        if tensors and tensors[0].is_cuda:
            torch.cuda.current_stream(tensors[0].device).synchronize()
            self.waited_s += time.perf_counter() - started
        return all_finite(tensors)
