"""Finds the route for a call that this run has not seen: an artifact, a build, or eager with a reason."""

from collections import Counter
from typing import TYPE_CHECKING

import torch

from ..contract.messages import Request
from ..contract.values import dtype_name
from ..store import Key
from . import host, quarantine
from .artifact import Artifact
from .block import Block
from .call import Call
from .choices import AUTO, Choices
from .failure import Failure
from .guards import describe_options, patch_names
from .jobs import Order
from .offers import make_offers
from .route import Route
from .supply import Found, Offer, Supply
from .weights import Layout

if TYPE_CHECKING:
    from .engine import Engine

_BUILDS_PER_REGION = 8
"""In one run. More would mean that an argument changes with every call."""
_WORTH_USING = 1.02


class Router:
    def __init__(self, engine: "Engine", choices: Choices) -> None:
        self._engine, self._choices = engine, choices
        self._offers: dict[torch.device, list[Offer]] = {}
        self._known_keys: list[Key] = [*engine.cache.all_keys(), *engine.queue.ordered_keys()]
        self._builds: Counter[str] = Counter()
        self._shapes_mode = choices.in_force(engine.settings)["shapes"][0]

    def offers(self, device: torch.device) -> list[Offer]:
        if device not in self._offers:
            self._offers[device] = make_offers(self._engine, self._choices, device)
        return self._offers[device]

    def route(self, cls: type, position: str, block: Block, call: Call, weights: tuple[Layout, ...]) -> Route:
        request: Request = {
            "region": cls.__name__,
            "device": str(call.device),
            "skeleton": block.skeleton,
            "call": call.spec,
            "inputs": [(list(shape), dtype_name(dtype)) for shape, dtype in call.layout],
            "weights": [(list(shape), dtype_name(dtype)) for shape, dtype in weights],
            "options": describe_options(call.options),
            "opaque_attention": call.opaque_attention,
        }
        patches = patch_names(call.options)
        route = Route(cls.__name__, "×".join(map(str, call.layout[0][0])))
        route.applies = lambda options: patch_names(options) == patches
        offers = [offer for offer in self.offers(call.device) if offer.key_parts]
        callee = _callee(block, call)
        if callee and offers and not (offers := [offer for offer in offers if offer.calls_back]):
            route.descends, route.reason = True, f"this backend cannot call {callee}"
            return route
        supplies = [Supply(self._engine, offer, request, self._shapes_mode, self._known_keys) for offer in offers]
        search = _Search(route, call, cls, position, f"{position} {block.digest}", calls_back=bool(callee))
        while self._look(search, supplies):
            pass
        return route

    def _look(self, search: "_Search", supplies: list[Supply]) -> bool:
        """Settle the route, or wait for an order and return True for another look."""
        route, options, target = search.route, search.call.options, self._engine.settings.target
        found = {supply: supply.find(options) for supply in supplies}
        if _must_descend(route, list(found.values()), search.call):
            return False
        ready = {supply: result.artifact for supply, result in found.items() if result.artifact}
        obstacles = {
            supply: result.rejected or search.failures.get(supply) or supply.obstacle()
            for supply, result in found.items()
            if supply not in ready
        }
        to_build = [supply for supply, obstacle in obstacles.items() if not obstacle]

        if self._engine.settings.mode == "cache-only" and not ready:
            self._engine.misses.add(f"{route.region} {route.sizes}")
        if self._engine.settings.mode == "cache-only":
            route.reason, to_build = "it is not in the cache, and the setting mode is cache-only", []
        elif to_build and self._builds[search.owner] >= _BUILDS_PER_REGION:
            route.reason, to_build = "its arguments keep changing", []
        for supply in to_build:
            if supply in search.ordered:
                continue
            is_spare = bool(ready) or supply is not to_build[0]
            order = supply.build_order(options, search.call.input_names(search.cls), found[supply].changed)
            order.is_spare, order.wants_timing = is_spare, self._choices.backend == AUTO and not target
            self._builds[search.owner] += not is_spare
            if not is_spare:
                route.reason = "it is being built in the background"
            if self._place(order, search, supply, waits=self._choices.waits and not is_spare):
                search.ordered.add(supply)
                return not order.cancelled

        if ready and target:
            route.reason = f"it is built for {target}, not for this machine"
            return False
        if ready:
            return self._choose(search, ready)
        unavailable = [offer.unavailable for offer in self.offers(search.call.device)]
        failures = [failure for failure in (*obstacles.values(), *unavailable) if failure]
        if not route.reason:
            # That one backend is not installed matters less than why another failed.
            route.failure = min(failures, key=lambda failure: failure.stage == "probe")
            route.reason = route.failure.explain()
        return False

    def _place(self, order: Order, search: "_Search", supply: Supply, *, waits: bool) -> bool:
        """Whether it was waited for."""
        order.position, order.node_id, order.waited = search.position, self._choices.node_id, waits
        placed = self._engine.queue.submit(order)
        if not waits:
            return False
        self._engine.queue.wait(placed)
        order.cancelled = placed.cancelled
        search.route.reason = "its build was cancelled" if placed.cancelled else ""
        if placed.failure is not None:
            search.failures[supply] = placed.failure
        elif not placed.cancelled:
            search.route.reason = "what was built for it does not fit this call"
        return True

    def _choose(self, search: "_Search", ready: dict[Supply, Artifact]) -> bool:
        route, ledger = search.route, self._engine.ledger
        if self._choices.backend != AUTO:
            return self._adopt(search, *next(iter(ready.items())))
        speedups = {supply: ledger.speedup(artifact.entry) for supply, artifact in ready.items()}
        timed = {supply: speedup for supply, speedup in speedups.items() if speedup is not None}
        route.reason = "it is built, and waits to be timed between prompts"
        for supply in ready.keys() - timed.keys():
            artifact = ready[supply]
            if failure := ledger.failure(artifact.entry.key, "timing", supply.offer.circumstances):
                route.reason = failure.explain()
            elif artifact not in search.timed:
                search.timed.add(artifact)
                waits = self._choices.waits and not timed
                if self._place(supply.timing_order(artifact), search, supply, waits=waits):
                    return True
        if not timed:
            return False
        best = max(timed, key=timed.__getitem__)
        route.speedup = timed[best]
        if timed[best] < _WORTH_USING:
            route.reason = f"{best.offer.name} was not faster than eager"
            likeliest = self.offers(search.call.device)[0]
            if lack := likeliest.unavailable:
                route.reason += f", and {likeliest.name} cannot be tried: {lack.cause}. {lack.remedy.rstrip('.')}"
            return False
        return self._adopt(search, best, ready[best])

    def _adopt(self, search: "_Search", supply: Supply, artifact: Artifact) -> bool:
        engine, route = self._engine, search.route
        if artifact.program is None:
            engine.crash_recorder.running[:] = artifact.label
            try:
                artifact.load(search.call.device, engine.temp)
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
        route.applies = lambda options: artifact.guards.miss(options) is None
        route.replayable = supply.recipe_of(artifact.entry).replayable and not search.calls_back
        return False


class _Search:
    """One call's way to its route."""

    def __init__(self, route: Route, call: Call, cls: type, position: str, owner: str, *, calls_back: bool) -> None:
        self.calls_back = calls_back
        self.route, self.call, self.cls, self.position, self.owner = route, call, cls, position, owner
        self.ordered: set[Supply] = set()
        self.timed: set[Artifact] = set()
        self.failures: dict[Supply, Failure] = {}


def _callee(block: Block, call: Call) -> str:
    """The Python code that an artifact for this call would have to call, if any."""
    if call.opaque_attention:
        return "the attention function that was chosen"
    return "layers that have their own way to multiply" if block.weights.opaque_layers else ""


def _must_descend(route: Route, found: list[Found], call: Call) -> bool:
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
