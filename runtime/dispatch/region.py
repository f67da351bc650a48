"""Dispatches the calls of one module: it finds each call's plan, and carries it out."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from ...contract import Uncompilable
from ...contract.chunk_state import ChunkState
from .. import host
from ..artifacts.guards import patches_attention
from ..blocks.block import Block
from ..blocks.call import Call, Form
from ..blocks.regions import (
    encloses_block,
    find_regions,
    has_other_entries,
    heavy_parts,
    is_lone_product,
    least_weights,
)
from ..blocks.swap import Forward, swapped
from ..builds.failure_log import FailureLog
from ..builds.queue import BuildQueue
from ..failure import KilnError
from ..options import NodeOptions
from ..planning.plan import Compiled, Descend, Eager, Settled, Wait
from ..planning.planner import Planner
from ..shield import Original
from ..subjects import VAE, Subject
from .compiled_calls import CompiledCalls, Outputs, PlannedCall
from .flops import FlopCounter
from .step import Step
from .tally import Tallies, Tally

_GIVES_WAY = "other code takes part in its attention"
_LONE_LAYER = "other code calls it apart from its block, and on a GPU a lone layer gains nothing"
_VIDEO_STARTS = "the first frames of a video would take code of their own"
_AS_IT_IS = nullcontext()


@dataclass
class Dispatch:
    """What the regions of one run share."""

    subject: Subject
    node: NodeOptions
    planner: Planner
    queue: BuildQueue
    failures: FailureLog
    tallies: Tallies
    compiled: CompiledCalls
    kept_blocks: dict[nn.Module, Block]
    step: Step = field(default_factory=Step)
    has_met_foreign_code: bool = False

    def report_failure(self, tally: Tally) -> None:
        if isinstance(tally.plan, Compiled) or (failure := tally.plan.failure) is None:
            return
        if self.failures.warn(failure) and failure.stage == "probe":
            self.failures.add(failure)
        # A block whose parts are compiled in its place does not end the prompt.
        if self.node.is_strict and isinstance(tally.plan, Eager):
            raise KilnError(f"Kiln: {failure.explain(falls_back=False)}")


class Region:
    def __init__(self, dispatch: Dispatch, module: nn.Module, position: str, *, within: "Region | None" = None) -> None:
        self.module = module
        self._dispatch, self._position = dispatch, position
        kept = dispatch.kept_blocks.get(module)
        self._block = kept if kept is not None and kept.resume() else None
        self._tallies: dict[Hashable, list[Tally]] = {}
        self._weights: object = None
        self._form: Form | None = None
        self._seen_in: Step | None = None
        self._is_outermost = within is None
        is_part = within is not None and not within._encloses_block
        # A part's own parts are swapped along with it.
        self._parts: list[Region] | None = [] if is_part else None
        self._encloses_block: bool = not is_part and encloses_block(module)
        # On a GPU its artifact would call the very kernel that eager calls.
        self._pays_on_cpu_only = is_lone_product(module) and not dispatch.node.lowers_precision
        self._may_be_walked = False
        self._keeps_state = dispatch.subject is VAE and ChunkState.may_be_in(module)

    def __call__(self, forward: Original, /, *args: Any, **kwargs: Any) -> Any:
        dispatch = self._dispatch
        step, forward.is_strict = dispatch.step, dispatch.node.is_strict
        step.outermost_calls += self._is_outermost
        if step.is_in_eager_call or step.is_in_artifact:
            return forward(*args, **kwargs)
        if self._pays_on_cpu_only and args and not getattr(args[0], "is_cpu", True):
            if self._may_be_walked and not step.descents:
                step.eager.append(dispatch.tallies.unplanned(type(self.module).__name__, Eager(_LONE_LAYER)))
            return forward(*args, **kwargs)
        if self.module._forward_pre_hooks or self.module._forward_hooks:
            step.is_repeatable = False
        counted = step.flops.total if step.flops else 0
        with step.launcher.unwatched() if step.launcher else _AS_IT_IS:
            tally, planned = self._plan(forward.function, args, kwargs)
            outputs = self._run_artifact(planned) if planned else None
        if step.flops:
            # Neither an artifact's own products nor the comparison's are work that ran uncompiled.
            step.flops.total = counted
        if tally is None:
            return forward(*args, **kwargs)
        if planned and outputs is not None:
            step.compiled.append(tally)
            return _deliver(planned, outputs)
        plan = tally.plan
        # The block within answers for itself.
        if not (isinstance(plan, Descend) and self._encloses_block and plan.failure is None):
            step.eager.append(tally)
        dispatch.report_failure(tally)
        if planned and planned.eagers_outputs is not None:
            return _deliver(planned, planned.eagers_outputs)
        if not isinstance(plan, Descend):
            return self._weighed(tally, partial(self._eager, forward, *args, **kwargs))
        if plan.reason != _GIVES_WAY:
            dispatch.has_met_foreign_code, step.is_repeatable = True, False
        step.descents += 1
        try:
            with swapped((part.module, part) for part in self._heavy_parts() if not part._may_be_walked):
                return forward(*args, **kwargs)
        finally:
            step.descents -= 1

    def _run_artifact(self, planned: PlannedCall) -> Outputs | None:
        step = self._dispatch.step
        step.is_in_artifact = True
        try:
            return self._dispatch.compiled.run(planned)
        finally:
            step.is_in_artifact = False

    def _weighed(self, tally: Tally, run: Callable[[], Any]) -> Any:
        """Runs an eager call, and counts its work, by which builds are ordered."""
        plan = tally.plan
        if tally.flops or not (plan.awaited or plan.rivals):
            result = run()
        else:
            with FlopCounter() as counter:
                result = run()
            tally.flops, self._dispatch.step.is_steady = counter.total, False
        if plan.awaited is not None:
            plan.awaited.work += tally.flops
        return result

    def _plan(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Tally | None, PlannedCall | None]:
        """The call's tally, if it is worth counting, and the call itself, if an artifact is to run it."""
        dispatch = self._dispatch
        try:
            state = ChunkState.of(self.module, kwargs) if self._keeps_state else None
            call = Call(type(self.module), args, kwargs, self._form, state)
            self._form = call.form
            if call.form.is_light or host.is_capturing(call.device):
                return None, None
            if call.starts_video:
                return dispatch.tallies.unplanned(type(self.module).__name__, Eager(_VIDEO_STARTS)), None
            block = self._current_block(call, forward)
            tally = self._tally(block, call)
        except Uncompilable as reason:
            return dispatch.tallies.unplanned(type(self.module).__name__, Descend(str(reason))), None
        if not isinstance(plan := tally.plan, Compiled):
            return tally, None
        return tally, PlannedCall(dispatch.step, tally, plan, block, call, partial(self._eager, forward))

    def parts_reached_otherwise(self) -> list["Region"]:
        """Those that must be regions from the start, since a call of the block may never pass through here."""
        return self._heavy_parts() if has_other_entries(self.module) else []

    def parts_of_a_walk(self) -> list["Region"]:
        """All of them, for a model in which other code may go through a block's layers by itself."""
        parts = [] if is_lone_product(self.module) else self._heavy_parts()
        for part in parts:
            part._may_be_walked = True
        return [each for part in parts for each in (part, *part.parts_of_a_walk())]

    def _heavy_parts(self) -> list["Region"]:
        if self._parts is None:
            modules = (find_regions if self._encloses_block else heavy_parts)(
                self.module, least_weights(self._dispatch.subject)
            )
            self._parts = [Region(self._dispatch, part, self._position, within=self) for part in modules]
        return self._parts

    def _eager(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        step = self._dispatch.step
        step.is_in_eager_call = True
        try:
            return forward(*args, **kwargs)
        finally:
            step.is_in_eager_call = False

    def _current_block(self, call: Call, forward: Forward) -> Block:
        if self._encloses_block and (call.opaque_attention or patches_attention(call.options)):
            raise Uncompilable(_GIVES_WAY)
        block, step = self._block, self._dispatch.step
        is_unchanged, self._seen_in = step.is_repeatable and self._seen_in is step, step
        if block is None or block.forward != forward or not block.is_current(call.dtype, call.device, is_unchanged):
            with host.outside_allocation_record():
                packs = self._dispatch.planner.packs(call.device)
                block = self._block = Block(self.module, call.dtype, call.device, forward, packs)
            self._weights = None
            self._dispatch.kept_blocks[self.module] = block
        if block.obstacle is not None:
            raise Uncompilable(block.obstacle)
        return block

    def _tally(self, block: Block, call: Call) -> Tally:
        """Only a trace tells in which dtypes the layers want their weights, and these may call for another artifact."""
        for _ in range(2):
            tally = self._tally_for_weights(block, call)
            if not isinstance(plan := tally.plan, Compiled) or plan.artifact.casts == block.casts:
                return tally
            block.cast_as(plan.artifact.casts)
        raise Uncompilable("the precision of its layers depends on that of their weights")

    def _tally_for_weights(self, block: Block, call: Call) -> Tally:
        dispatch, weights = self._dispatch, block.weights.layout()
        if weights is not self._weights:
            self._weights, self._tallies = weights, dispatch.tallies.of_block(block.digest, weights)
        tallies = self._tallies.setdefault((call.form, call.opaque_attention), [])
        for tally in tallies:
            if _applies(tally.plan, call, dispatch.step):
                return tally
        with host.outside_allocation_record():
            planner = dispatch.planner.for_call(type(self.module), self._position, block, call)
            while isinstance(plan := planner.plan(), Wait):
                dispatch.queue.wait(plan.request)
            if block.changes_with_a_lora:
                unpacked = Block(self.module, call.dtype, call.device, block.forward)
                if unpacked.obstacle is None:
                    dispatch.planner.for_call(type(self.module), self._position, unpacked, call).build_ahead()
        tallies.append(Tally(type(self.module).__name__, call.form.sizes, plan))
        return tallies[-1]


def _deliver(planned: PlannedCall, outputs: Outputs) -> Any:
    weights = planned.block.weights
    try:
        result = planned.plan.artifact.deliver(planned.call, outputs)
    except Exception:
        weights.refill()
        raise
    weights.spent = None
    return result


def _applies(plan: Settled, call: Call, step: Step) -> bool:
    if not (isinstance(plan, Compiled) and step.is_repeatable):
        return plan.applies(call.options)
    if (guards := plan.artifact.guards) not in step.sound_code:
        if guards.code_miss():
            return False
        step.sound_code.add(guards)
    return guards.options_miss(call.options or {}) is None
