"""Decides for each step of one run whether it is replayed whole, launched as graphs of its blocks, or left alone."""

from collections.abc import Hashable
from functools import partial

from torch import nn

from ..blocks.swap import Handler
from ..dispatch.region import Dispatch
from ..dispatch.step import Step
from ..planning.plan import Compiled
from .block_graphs import BlockGraphs
from .cuda_graphs import CudaGraphs
from .memory import ModelMemory, Workload
from .recorder import MOVING_WEIGHTS, OTHER_CODE, obstacle_in
from .replay import DEVICE_BOUND, Replay
from .whole_step import LastModel

_MOST_WAITING = 0.2
"""The share of a step that the host may spend waiting for the card, and still count as its bottleneck."""
_HOST_BOUND_FLOPS = 1e8
"""In a call on a CPU, where the host never waits. It does this much in two or three milliseconds."""


class RunGraphs:
    """The `Shortcuts` of one run."""

    def __init__(
        self,
        dispatch: Dispatch,
        memory: ModelMemory,
        last_model: LastModel | None,
        graphs: CudaGraphs | None,
        why_no_graphs: str,
    ) -> None:
        """Without `last_model`, no step is replayed whole."""
        self._memory, self._graphs, self._why_no_graphs = memory, graphs, why_no_graphs
        self._blocks = graphs and BlockGraphs(dispatch, graphs)
        self._replay = last_model and Replay(dispatch, memory, last_model, graphs)
        self._workload, self._launches_before = Workload(), 0

    def begin_step(self, step: Step, model: nn.Module, sizes: Hashable, *, is_plain: bool) -> Handler | None:
        workload = self._workload = self._memory.workload(sizes)
        self._launches_before = self._launches()
        if self._replay:
            self._replay.last_replayed = None
        if not workload.is_host_bound:
            return None
        if self._blocks:
            self._blocks.begin_step(step)
        return partial(self._replay.run, model) if self._replay and is_plain and not workload.obstacle else None

    def end_step(self, step: Step, seconds: float) -> None:
        plans = [tally.plan for tally in dict.fromkeys(step.compiled) if isinstance(tally.plan, Compiled)]
        if not plans:
            return
        is_measured = step.is_steady and step.flops is None and self._launches() == self._launches_before
        is_host_bound = step.waited_s < _MOST_WAITING * seconds if is_measured and step.waited_s else None
        if step.is_replayed:
            if self._replay and (kept := self._replay.last_replayed) and is_host_bound is not None:
                kept.is_host_bound = is_host_bound
            return
        if plans[0].candidate.config.device.type == "cpu":
            is_host_bound = sum(tally.flops for tally in step.compiled) < _HOST_BOUND_FLOPS * len(step.compiled)
        if is_host_bound is not None:
            self._workload.is_host_bound = is_host_bound
        self._workload.obstacle = _obstacle_to_replay(step, plans)

    def forget(self) -> None:
        if self._replay:
            self._replay.forget()

    def end_run(self) -> str:
        replay, workload, launches = self._replay, self._workload, self._launches()
        if self._graphs:
            if replay and replay.steps and self._blocks:
                # The first steps of several runs must not add up to graphs of blocks, which whole steps leave unused.
                self._graphs.forget_sightings(self._blocks.sighted)
            self._graphs.end_run()
        notes = []
        if replay and replay.steps:
            notes.append(f"{replay.steps} step{'s' * (replay.steps > 1)} replayed whole")
        if launches:
            notes.append(f"{launches} CUDA graph launch{'es' * (launches > 1)}")
        if workload.is_host_bound is False and (replay or self._graphs) and not notes:
            return f"nothing is replayed, since {DEVICE_BOUND}"
        if replay and not replay.steps and workload.is_host_bound and (why := workload.obstacle or replay.obstacle):
            notes.append(f"no step is replayed whole, since {why}")
        why = (replay and replay.obstacle_to_graph) or (self._blocks and self._blocks.obstacle) or self._why_no_graphs
        if why and not launches:
            notes.append(f"no CUDA graph, since {why}")
        return "; ".join(notes)

    def _launches(self) -> int:
        return sum(each.launches for each in (self._blocks, self._replay) if each)


def _obstacle_to_replay(step: Step, plans: list[Compiled]) -> str:
    """What an ordinary step already shows, so that no step need be written down in vain."""
    if not step.is_repeatable:
        return OTHER_CODE
    if any(tally.plan.awaited for tally in step.eager):
        return "some of its blocks are still being built"
    return next(filter(None, map(obstacle_in, plans)), MOVING_WEIGHTS if step.has_moving_weights else "")
