"""What one model's runs have found out about replaying its steps. None of it refers to the model."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeVar

from ...backends import Program
from ...contract.tape import Tape, program_of
from .. import host
from .cuda_graphs import REPLAYS_TO_REPAY
from .whole_step import WholeStep

_MOST_PROGRAMS = 8
_MOST_NOTES = 64
_RUNS_BETWEEN_ATTEMPTS = 8

_Value = TypeVar("_Value")


@dataclass(eq=False)
class KeptProgram:
    tape: Tape
    artifacts: list[Program | None]
    program: Program
    is_compared: bool = False
    """Whether it has given the model's own result."""
    is_host_bound: bool | None = None
    """When it runs without a graph. None until such a step has been timed."""
    patience: int = 1
    """Steps without a graph before one is recorded. Weights that move between short runs would get one each time."""
    launches: int | None = None
    """Of its graphs, since the last recording if there was one."""

    def note_recording(self) -> None:
        is_repaid = self.launches is None or self.launches >= REPLAYS_TO_REPAY
        self.patience, self.launches = 1 if is_repaid else 2 * self.patience, 0


@dataclass
class Workload:
    """What the latest steps of one size showed."""

    is_host_bound: bool | None = None
    obstacle: str = ""
    """To replaying them whole."""


class ModelMemory:
    def __init__(self) -> None:
        self._programs: list[KeptProgram] = []
        self._workloads: OrderedDict[Hashable, Workload] = OrderedDict()
        self._refusals: OrderedDict[Hashable, tuple[str, int]] = OrderedDict()

    def workload(self, sizes: Hashable) -> Workload:
        return _keep(self._workloads, sizes, self._workloads.get(sizes) or Workload())

    def program_for(self, whole: WholeStep) -> KeptProgram:
        """That of an earlier tape with the same ops on the same kinds of tensor, or else a new one."""
        tape, artifacts = whole.tape, [plan.artifact.program for plan in whole.plans]
        kept = next((each for each in self._programs if each.artifacts == artifacts and each.tape == tape), None)
        if kept is None:
            with host.outside_allocation_record():
                kept = KeptProgram(tape, artifacts, program_of(tape, list(filter(None, artifacts))))
        self._programs = [*(each for each in self._programs if each is not kept), kept][-_MOST_PROGRAMS:]
        return kept

    def forget_programs(self) -> None:
        self._programs = []

    def note_refusal(self, kind: Hashable, reason: str) -> None:
        _keep(self._refusals, kind, (reason, _RUNS_BETWEEN_ATTEMPTS))

    def recall_refusal(self, kind: Hashable) -> str:
        """Why such steps could not be written down. Ask once in a run, since every few runs it is tried again."""
        reason, runs = self._refusals.pop(kind, ("", 0))
        if runs > 1:
            self._refusals[kind] = reason, runs - 1
        return reason


def _keep(table: OrderedDict[Hashable, _Value], key: Hashable, value: _Value) -> _Value:
    table[key] = value
    table.move_to_end(key)
    if len(table) > _MOST_NOTES:
        table.popitem(last=False)
    return value
