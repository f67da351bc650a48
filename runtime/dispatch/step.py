"""One pass through the model. Its calls are counted once its result is known to be used."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from ...backends import Program
from .. import host
from ..artifacts.guards import Guards
from ..planning.plan import Compiled
from .flops import FlopCounter
from .tally import Tally


class Launcher(Protocol):
    def run(self, program: Program, kind: Hashable, tensors: list[torch.Tensor], count: int) -> Sequence[torch.Tensor]:
        """As `program(tensors)`. The first `count` are the call's inputs, and `kind` stands for their sizes."""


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
    """What compiled calls go through, to be replayed as graphs or written down."""
    weights_period: object = None
    """Shared by the steps between which nothing can have changed a weight."""

    compiled: list[Tally] = field(default_factory=list)
    eager: list[Tally] = field(default_factory=list)
    outermost_calls: int = 0
    """The same in eager and compiled. Steps of which a cache skips a part, or a patch repeats one, differ in it."""
    has_unchecked_calls: bool = False
    is_steady: bool = True
    """No artifact was new to it, so its time means something."""
    launched: list[Compiled] = field(default_factory=list)
    """Since the device was last known to be sound. A GPU reports a fault some calls after the one that caused it."""
    sound_code: set[Guards] = field(default_factory=set)
    """Whose code guards have held. Only other code could change that within a step."""
    surroundings: host.Surroundings | None = None
    """As the first compiled call found them, which is after the wrappers around the model have had their say."""
