"""Carries out the compiled plans of one run, and checks them against eager."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ... import backends
from ...contract import Uncompilable
from ...contract.comparison import ROUNDING_LAYERS
from .. import host
from ..artifacts.artifact import Artifact
from ..artifacts.guards import Options
from ..artifacts.quarantine import is_from_artifact
from ..artifacts.trust import Shapes, Verification
from ..blocks.block import Block
from ..blocks.call import Call
from ..blocks.fetcher import Fetcher
from ..blocks.swap import Forward
from ..builds.failure_log import FailureLog
from ..failure import Failure, first_line, is_device_fault
from ..planning.plan import Compiled, Descend, Eager
from .execution import execute, run_reference, without_override
from .step import Step
from .tally import Tallies, Tally

_SIZES_COMPARED = 8
"""At once, for one artifact in one run. The experts of a mixture get another number of tokens at nearly every call."""

Outputs = Sequence[torch.Tensor]


@dataclass(slots=True)
class PlannedCall:
    step: Step
    tally: Tally
    plan: Compiled
    block: Block
    call: Call
    eager: Forward
    eagers_outputs: Outputs | None = None
    """Those of a comparison. If the artifact's are not used these are, since other code may count eager's runs."""


class CompiledCalls:
    def __init__(self, tallies: Tallies, failures: FailureLog, fetcher: Fetcher | None) -> None:
        self._tallies, self._failures, self._fetcher = tallies, failures, fetcher
        self.checks_results = True
        """Off once eager has been seen to give NaN too."""
        self.on_short_memory: Callable[[], object] = lambda: None
        self._compared: Counter[Artifact] = Counter()
        self._surroundings: host.Surroundings | None = None

    def run(self, planned: PlannedCall) -> Outputs | None:
        """The call's flat outputs, or None if it must run in eager. The tally's plan then tells why."""
        weights, outputs = planned.block.weights, None
        try:
            outputs = self._run(planned)
        finally:
            if outputs is None:
                weights.refill()
        return outputs

    def end_step(self) -> None:
        if self._fetcher is not None:
            self._fetcher.end_step()

    def _run(self, planned: PlannedCall) -> Outputs | None:
        host.check_interrupt()
        step, tally = planned.step, planned.tally
        if step.surroundings is None:
            step.surroundings = self.look_around()
        try:
            only_runs = tally.verification is not None and not step.is_audit and step.call_to_compare is None
            if only_runs and planned.plan.only_launches:
                return self._outputs(planned)
            # Loaded code, the libraries' workspaces and a backend's own buffers outlive the block.
            with host.outside_allocation_record():
                return self._outputs(planned)
        except Uncompilable as reason:
            tally.change_to(Descend(str(reason)))
            return None
        except Exception as error:
            if isinstance(error, host.Interrupt) or not host.is_out_of_memory(error):
                raise
            # The traceback would keep the failed call's memory alive.
            cause = first_line(error)
        self._fall_back_for_memory(planned, cause)
        return None

    def reject(self, plan: Compiled, kind: str, stage: str, cause: str) -> None:
        failure = plan.candidate.reject(plan.artifact, kind, stage, cause)
        for tally in self._tallies.using(plan.artifact):
            tally.change_to(Eager.after(failure))

    def look_around(self) -> host.Surroundings:
        """A pack may put a new function in the same place for each step. Within a run that counts as the same."""
        found = host.surroundings()
        if self._surroundings is None or found.keys() != self._surroundings.keys():
            self._surroundings = found
            self._compared.clear()
            for tally in self._tallies:
                tally.verification = None
        return self._surroundings

    def _outputs(self, planned: PlannedCall) -> Outputs | None:
        step, tally, call = planned.step, planned.tally, planned.call
        if step.is_audit:
            self._compare(planned)
            return None
        is_trusted = tally.verification is not None or self._take_earlier_verification(planned)
        if not is_trusted or (step.call_to_compare is not None and self._has_turn(planned)):
            try:
                outputs = self._compare(planned)
            except Exception as error:
                # A comparison needs more memory than the call, and one in rotation can be done without.
                if not (is_trusted and host.is_out_of_memory(error)):
                    raise
                return None
            # A comparison leaves out the attention override, so its result is not the call's.
            if outputs is None or without_override(call.options) is call.options:
                return outputs
            del outputs
        outputs = self._execute(planned, call.options)
        if outputs is None or not self.checks_results:
            return outputs
        if step.is_repeatable:
            step.has_unchecked_calls = True
        elif not step.check_finite(outputs):
            self._after_nan(planned)
            return None
        else:
            step.launched.clear()
        return outputs

    def _take_earlier_verification(self, planned: PlannedCall) -> bool:
        artifact = planned.plan.artifact
        has_many_sizes = self._compared[artifact] >= _SIZES_COMPARED
        verification = artifact.trust.recall(
            _shapes(planned.call), self._surroundings or {}, at_any_size=has_many_sizes
        )
        if verification is not None:
            planned.tally.verification, planned.tally.flops = verification, verification.flops
        return verification is not None

    def _has_turn(self, planned: PlannedCall) -> bool:
        """Whether this is the call that its step compares in rotation."""
        step = planned.step
        if not planned.tally.is_unseen and len(step.compiled) < (step.call_to_compare or 0):
            return False
        step.call_to_compare = None
        return True

    def _compare(self, planned: PlannedCall) -> Outputs | None:
        """The artifact's outputs, if they are eager's. Otherwise it leaves eager's own in `planned`."""
        started = time.perf_counter()
        try:
            return self._outputs_if_right(planned)
        finally:
            planned.step.comparisons += 1
            planned.step.compared_s += time.perf_counter() - started

    def _outputs_if_right(self, planned: PlannedCall) -> Outputs | None:
        step, tally, block, call = planned.step, planned.tally, planned.block, planned.call
        artifact = planned.plan.artifact
        step.is_steady = False
        options = without_override(call.options)
        block.weights.page_in()
        reference = run_reference(artifact, call, block, planned.eager, options)
        step.launched.clear()
        if reference.has_same_form and options is call.options:
            planned.eagers_outputs = reference.outputs
        if not reference.can_judge:
            tally.note = "eager's own result has NaN or infinite values, so there is nothing to compare with"
            return None
        outputs = self._execute(planned, options)
        if outputs is None:
            return None
        precision = ROUNDING_LAYERS if block.weights.has_rounding_layers else artifact.entry.key.parts["precision"]
        comparison = reference.judge(outputs, call, precision)
        if not comparison.acceptable:
            step.is_spoilt = any(each in step.compiled for each in self._tallies.using(artifact))
            self.reject(planned.plan, "mismatch", "verify", str(comparison))
            return None
        self._compared[artifact] += 1
        if not step.is_audit:
            verification = Verification(comparison.error, reference.seconds, reference.flops)
            artifact.trust.remember(_shapes(call), self._surroundings or {}, verification)
            tally.verification, tally.flops, tally.note = verification, verification.flops, ""
        return outputs

    def _after_nan(self, planned: PlannedCall) -> None:
        options = without_override(planned.call.options)
        if not run_reference(planned.plan.artifact, planned.call, planned.block, planned.eager, options).can_judge:
            self.checks_results = False
            planned.tally.note = "eager's own result has NaN or infinite values"
        # Otherwise the override may be the cause, which a second run without it tells.
        elif options is planned.call.options or self._compare(planned) is None:
            if isinstance(planned.tally.plan, Compiled):
                self.reject(planned.plan, "mismatch", "run", "it gave NaN or infinity, and eager did not")
        else:
            self.checks_results = False

    def _execute(self, planned: PlannedCall, options: Options) -> Outputs | None:
        plan = planned.plan
        planned.step.launched.append(plan)
        try:
            outputs = execute(plan, planned.call, planned.block, options, planned.step, self._fetcher)
            plan.artifact.drop_files()
            if self._fetcher is not None:
                self._fetcher.look_ahead()
            return outputs
        except (Uncompilable, host.Interrupt):
            raise
        except Exception as error:
            if host.is_out_of_memory(error) or is_device_fault(error) or not is_from_artifact(error):
                raise
            cause = first_line(error)
        self._release_memory(plan.artifact)
        with host.outside_allocation_record():
            # If eager raises too, the call is at fault and not the artifact. ComfyUI then shows eager's error.
            run_reference(plan.artifact, planned.call, planned.block, planned.eager, options)
        self.reject(plan, "crash", "run", cause)
        return None

    def _fall_back_for_memory(self, planned: PlannedCall, cause: str) -> None:
        artifact = planned.plan.artifact
        self._release_memory(artifact)
        host.empty_device_cache()
        advice = "Use a smaller size or batch, or fewer ControlNets. The next run tries the artifact again."
        stage = "verify" if planned.tally.verification is None else "run"
        failure = Failure("memory", artifact.backend, artifact.region, stage, cause, advice)
        failure = planned.plan.candidate.with_reproducer(failure, artifact.entry)
        self._failures.add(failure)
        planned.tally.change_to(Eager.after(failure))

    def _release_memory(self, artifact: Artifact) -> None:
        backends.backend(artifact.backend).release_memory()
        self.on_short_memory()


def _shapes(call: Call) -> Shapes:
    return tuple(tuple(shape) for shape, _ in call.layout)
