"""Dispatches the calls of one module."""

from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from ... import backends
from ...contract import Uncompilable
from ...contract.clock import synchronised_clock
from ...contract.comparison import ROUNDING_LAYERS
from .. import host
from ..artifacts.artifact import Artifact, Verification
from ..artifacts.guards import patches_attention
from ..blocks.block import Block, is_own_method
from ..blocks.call import Call, Form
from ..blocks.regions import encloses_block, find_regions, heavy_parts, is_lone_product
from ..blocks.swap import Forward, swapped
from ..failure import Failure
from ..planning.plan import Plan
from .execution import execute, run_reference, without_override

if TYPE_CHECKING:
    from .run import Run

_TIMED_CALLS = 2
_EAGER = object()
"""In place of a result: the call must run in eager after all."""


class Region:
    def __init__(self, run: "Run", module: nn.Module, position: str, *, is_part: bool = False) -> None:
        self.module = module
        self._run, self._position = run, position
        self._class = type(module)
        kept = run.kept_blocks.get(module)
        self._block = kept if kept is not None and kept.resume() else None
        self._routes: dict[object, list[Plan]] = {}
        self._weights: object = None
        self._form: Form | None = None
        # A part's own parts are swapped along with it.
        self._parts: list[Region] | None = [] if is_part else None
        self._encloses_block = not is_part and encloses_block(module)
        # On a GPU its artifact would call the very kernel that eager calls.
        self._pays_on_cpu_only = is_lone_product(module) and not run.choices.lowers_precision

    def __call__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = self._run
        if run.step.is_in_eager_call or (self._pays_on_cpu_only and args and not getattr(args[0], "is_cpu", True)):
            return forward(*args, **kwargs)
        if (planned := self._plan(forward, args, kwargs)) is None:
            return forward(*args, **kwargs)
        route, call = planned
        if route.artifact is not None and call is not None:
            try:
                if (result := self._call_compiled(route, route.artifact, call, forward)) is not _EAGER:
                    return result
            except Uncompilable as reason:
                route = run.detour(self._class.__name__, str(reason))
        # The block within answers for itself.
        if not (route.descends and self._encloses_block):
            run.step.eager.append(route)
        if route.descends:
            with swapped((part.module, part) for part in self._heavy_parts()):
                return forward(*args, **kwargs)
        run.report_failure(route)
        return self._eager(forward, *args, **kwargs)

    def _plan(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Plan, Call | None] | None:
        """None for a call that is not worth counting."""
        try:
            call = Call(self._class, args, kwargs, self._form)
            self._form = call.form
            if call.form.is_light or host.is_capturing(call.device):
                return None
            return self._route(call, forward), call
        except Uncompilable as reason:
            return self._run.detour(self._class.__name__, str(reason)), None
        except host.Interrupt:
            raise
        except Exception as error:
            # A model that surprises Kiln must still render.
            return self._run.detour_after(self._class.__name__, error), None

    def _heavy_parts(self) -> list["Region"]:
        if self._parts is None:
            modules = (find_regions if self._encloses_block else heavy_parts)(self.module)
            self._parts = [
                Region(self._run, part, self._position, is_part=not self._encloses_block) for part in modules
            ]
        return self._parts

    def _eager(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        step = self._run.step
        step.is_in_eager_call = True
        try:
            return forward(*args, **kwargs)
        finally:
            step.is_in_eager_call = False

    def _route(self, call: Call, forward: Forward) -> Plan:
        if not is_own_method(self.module, "forward", forward):
            raise Uncompilable("another pack replaced its forward")
        if self._encloses_block and (call.opaque_attention or patches_attention(call.options)):
            raise Uncompilable("other code takes part in its attention")
        block = self._block
        if block is None or not block.is_current(call.dtype, call.device):
            block = self._block = Block(self.module, call.dtype, call.device)
            self._weights = None
            self._run.kept_blocks[self.module] = block
        if block.obstacle is not None:
            raise Uncompilable(block.obstacle)
        weights = block.weights.layout()
        if weights is not self._weights:
            self._weights, self._routes = weights, self._run.routes_of(block.digest, weights)
        routes = self._routes.setdefault((call.form, call.opaque_attention), [])
        for route in routes:
            if route.applies(call.options):
                return route
        routes.append(self._run.router.route(self._class, self._position, block, call, weights))
        return routes[-1]

    def _call_compiled(self, route: Plan, artifact: Artifact, call: Call, forward: Forward) -> Any:
        host.check_interrupt()
        step = self._run.step
        if step.is_audit:
            self._verify(route, artifact, call, forward)
            return _EAGER
        outputs = None
        if (verification := artifact.verified.get(call.layout)) is None:
            outputs = self._verify(route, artifact, call, forward)
            if (verification := artifact.verified.get(call.layout)) is None:
                return _EAGER
        route.verification = verification
        if outputs is None:
            is_timed = verification.timed_calls < _TIMED_CALLS
            started = synchronised_clock(call.device) if is_timed else 0.0
            if (outputs := self._execute(route, artifact, call, call.options, forward)) is None:
                return _EAGER
            if is_timed:
                verification.timed_calls += 1
                verification.compiled_s = min(verification.compiled_s, synchronised_clock(call.device) - started)
        step.compiled.append(route)
        return artifact.deliver(call, outputs)

    def _verify(self, route: Plan, artifact: Artifact, call: Call, forward: Forward) -> Any:
        """The artifact's outputs, if they are right and serve as this call's result."""
        self._run.step.is_steady = False
        assert self._block is not None
        weights, options = self._block.weights, without_override(call.options)
        weights.page_in()
        eager = partial(self._eager, forward)
        if call.device.type != "cpu":
            # Libraries load and choose their kernels on first use, which would count as eager's time.
            run_reference(artifact, call, eager, options)
        reference = run_reference(artifact, call, eager, options)
        if not reference.can_judge:
            route.reason = "eager's own result has NaN or infinite values, so there is nothing to compare with"
            return None
        started = synchronised_clock(call.device)
        outputs = self._execute(route, artifact, call, options, forward)
        seconds = synchronised_clock(call.device) - started
        artifact.drop_files()
        if outputs is None:
            return None
        precision = ROUNDING_LAYERS if weights.opaque_layers else artifact.entry.key.parts["precision"]
        comparison = reference.judge(outputs, call, precision)
        if not comparison.acceptable:
            self._run.reject(route, "mismatch", "verify", str(comparison))
            return None
        route.reason = ""
        artifact.verified.setdefault(call.layout, Verification(comparison.error, reference.seconds, seconds))
        return outputs if options is call.options else None

    def _execute(self, route: Plan, artifact: Artifact, call: Call, options: Any, forward: Forward) -> Any:
        assert self._block is not None
        run = self._run
        graphs = run.cuda_graphs if route.replayable and not run.step.is_audit else None
        try:
            return execute(artifact, call, self._block.weights, options, run.engine.crash_recorder, graphs)
        except (Uncompilable, host.Interrupt):
            raise
        except Exception as error:
            # The traceback would keep the failed call's memory alive.
            cause, is_memory = f"{type(error).__name__}: {error}".splitlines()[0], host.is_out_of_memory(error)
        backends.backend(artifact.backend).release_memory()
        if run.cuda_graphs is not None:
            run.cuda_graphs.clear()
        if is_memory:
            host.empty_device_cache()
            advice = "Use a smaller size or batch, or fewer ControlNets. The next run tries the artifact again."
            assert route.supply is not None
            failure = Failure("memory", artifact.backend, artifact.region, "run", cause, advice)
            failure = route.supply.documented(failure, artifact.entry)
            run.engine.jobs.add_failed(failure)
            route.fall_back(failure.explain(), failure)
            return None
        # If eager raises too, the call is at fault and not the artifact. ComfyUI then shows eager's error.
        run_reference(artifact, call, partial(self._eager, forward), options)
        run.reject(route, "crash", "run", cause)
        return None
