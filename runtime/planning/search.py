"""One call's way to its route: take an artifact that is ready, order the builds and timings that are not, or wait."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .. import host
from ..artifacts import quarantine
from ..artifacts.artifact import Artifact
from ..blocks.call import Call
from ..builds.jobs import BuildRequest
from ..failure import Failure
from ..options import AUTO, NodeOptions
from .candidate import BackendConfig, Candidate, Found
from .plan import Plan

if TYPE_CHECKING:
    from ..engine import Engine

_BUILDS_PER_REGION = 8
"""In one run. More would mean that an argument changes with every call."""
_WORTH_USING = 1.02


@dataclass
class Search:
    engine: "Engine"
    choices: NodeOptions
    offers: list[BackendConfig]
    """All, the likeliest first, whether or not they can serve this call."""
    route: Plan
    call: Call
    input_names: list[str]
    position: str
    builds: Counter[str]
    """By position, of those that this kind of block has ordered in the run."""
    _ordered: set[Candidate] = field(default_factory=set)
    _timed: set[Artifact] = field(default_factory=set)
    _failures: dict[Candidate, Failure] = field(default_factory=dict)

    def settle(self, supplies: list[Candidate]) -> None:
        while self._look(supplies):
            pass

    def _look(self, supplies: list[Candidate]) -> bool:
        """Settle the route, or wait for an order and return True for another look."""
        route, options, target = self.route, self.call.options, self.engine.settings.target
        found = {supply: supply.find(options) for supply in supplies}
        if _must_descend(route, list(found.values()), self.call):
            return False
        ready = {supply: result.artifact for supply, result in found.items() if result.artifact}
        obstacles = {
            supply: result.rejected or self._failures.get(supply) or supply.obstacle()
            for supply, result in found.items()
            if supply not in ready
        }
        to_build = [supply for supply, obstacle in obstacles.items() if not obstacle]

        if self.engine.settings.mode == "cache-only" and not ready:
            self.engine.misses.add(f"{route.region} {route.sizes}")
        if self.engine.settings.mode == "cache-only":
            route.reason, to_build = "it is not in the cache, and the setting mode is cache-only", []
        elif to_build and self.builds[self.position] >= _BUILDS_PER_REGION:
            route.reason, to_build = "its arguments keep changing", []
        for supply in to_build:
            if supply in self._ordered:
                continue
            is_spare = bool(ready) or supply is not to_build[0]
            order = supply.build_order(options, self.input_names, found[supply].changed)
            order.is_spare, order.wants_timing = is_spare, self.choices.backend == AUTO and not target
            self.builds[self.position] += not is_spare
            if not is_spare:
                route.reason = "it is being built in the background"
            if self._place(order, supply, waits=self.choices.waits and not is_spare):
                self._ordered.add(supply)
                return not order.cancelled

        if ready and target:
            route.reason = f"it is built for {target}, not for this machine"
            return False
        if ready:
            return self._choose(ready)
        unavailable = [offer.unavailable for offer in self.offers]
        failures = [failure for failure in (*obstacles.values(), *unavailable) if failure]
        if not route.reason:
            # That one backend is not installed matters less than why another failed.
            route.failure = min(failures, key=lambda failure: failure.stage == "probe")
            route.reason = route.failure.explain()
        return False

    def _place(self, order: BuildRequest, supply: Candidate, *, waits: bool) -> bool:
        """Whether it was waited for."""
        order.position, order.node_id, order.waited = self.position, self.choices.node_id, waits
        placed = self.engine.queue.submit(order)
        if not waits:
            return False
        self.engine.queue.wait(placed)
        order.cancelled = placed.cancelled
        self.route.reason = "its build was cancelled" if placed.cancelled else ""
        if placed.failure is not None:
            self._failures[supply] = placed.failure
        elif not placed.cancelled:
            self.route.reason = "what was built for it does not fit this call"
        return True

    def _choose(self, ready: dict[Candidate, Artifact]) -> bool:
        route, history = self.route, self.engine.history
        if self.choices.backend != AUTO:
            return self._adopt(*next(iter(ready.items())))
        speedups = {supply: history.speedup(artifact.entry) for supply, artifact in ready.items()}
        timed = {supply: speedup for supply, speedup in speedups.items() if speedup is not None}
        route.reason = "it is built, and waits to be timed between prompts"
        for supply in ready.keys() - timed.keys():
            artifact = ready[supply]
            if failure := history.failure(artifact.entry.key, "timing", supply.offer.circumstances):
                route.reason = failure.explain()
            elif artifact not in self._timed:
                self._timed.add(artifact)
                waits = self.choices.waits and not timed
                if self._place(supply.timing_order(artifact), supply, waits=waits):
                    return True
        if not timed:
            return False
        best = max(timed, key=timed.__getitem__)
        route.speedup = timed[best]
        if timed[best] < _WORTH_USING:
            route.reason = f"{best.offer.name} was not faster than eager"
            likeliest = self.offers[0]
            if lack := likeliest.unavailable:
                route.reason += f", and {likeliest.name} cannot be tried: {lack.cause}. {lack.remedy.rstrip('.')}"
            return False
        return self._adopt(best, ready[best])

    def _adopt(self, supply: Candidate, artifact: Artifact) -> bool:
        engine, route = self.engine, self.route
        if artifact.program is None:
            engine.crash_recorder.running[:] = artifact.label
            try:
                artifact.load(self.call.device, engine.temp)
            except Exception as error:
                if not artifact.entry.path.exists():  # Another process has just evicted it.
                    return True
                cause = f"{type(error).__name__}: {error}"
                # Neither a lack of memory nor a missing runtime is the artifact's fault.
                if host.is_out_of_memory(error) or isinstance(error, (ImportError, OSError)):
                    kind = "memory" if host.is_out_of_memory(error) else "unavailable"
                    failure = Failure(kind, artifact.backend, artifact.region, "load", cause)
                else:
                    failure = supply.reject(artifact, "crash", "load", cause)
                route.fall_back(failure.explain(), failure)
                return False
            finally:
                engine.crash_recorder.running[:] = quarantine.NOTHING
            engine.cache_hits += artifact.entry.id not in engine.built_here
        route.artifact, route.supply, route.reason = artifact, supply, ""
        route.applies = artifact.guards.hold
        return False


def _must_descend(route: Plan, found: list[Found], call: Call) -> bool:
    """What stops a trace stops it for every backend."""
    fitting = [result.artifact for result in found if result.artifact]
    signs = [record for record in fitting if record.declined] if fitting else [result.foreign for result in found]
    if (sign := next(filter(None, signs), None)) is None:
        return False
    guards = sign.guards
    miss = guards.miss(call.options)
    route.descends, route.reason = True, miss.reason if miss else str(sign.declined)
    route.applies = lambda options: guards.miss(options) == miss
    return True
