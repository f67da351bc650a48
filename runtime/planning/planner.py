"""Finds the route for a call that this run has not seen: an artifact, a build, or eager with a reason."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

import torch

from ...contract.messages import Request
from ...contract.values import dtype_name
from ...store import Key
from ..artifacts.guards import describe_options, patch_names
from ..blocks.block import Block
from ..blocks.call import Call
from ..blocks.weights import Layout
from ..options import NodeOptions
from .backend_config import make_offers
from .candidate import BackendConfig, Candidate
from .plan import Plan
from .search import Search

if TYPE_CHECKING:
    from ..engine import Engine


class Planner:
    def __init__(self, engine: "Engine", choices: NodeOptions) -> None:
        self._engine, self._choices = engine, choices
        self._offers: dict[torch.device, list[BackendConfig]] = {}
        self._known_keys: defaultdict[str | None, list[Key]] = defaultdict(list)
        """By the digest of their block, so that a full cache does not slow each route."""
        for key in (*engine.cache.all_keys(), *engine.queue.ordered_keys()):
            self._known_keys[key.parts.get("configuration")].append(key)
        self._builds: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._shapes_mode = choices.in_force(engine.settings)["shapes"][0]

    def offers(self, device: torch.device) -> list[BackendConfig]:
        if device not in self._offers:
            self._offers[device] = make_offers(self._engine, self._choices, device)
        return self._offers[device]

    def route(self, cls: type, position: str, block: Block, call: Call, weights: tuple[Layout, ...]) -> Plan:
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
        route = Plan(cls.__name__, "×".join(map(str, call.layout[0][0])))
        route.applies = lambda options: patch_names(options) == patches
        offers = [offer for offer in self.offers(call.device) if offer.key_parts]
        calls_back = call.opaque_attention or bool(block.weights.opaque_layers)
        able = [offer for offer in offers if offer.calls_back]
        # Failing these, the others serve the blocks whose trace turns out to call nothing back.
        if calls_back and any(offer.recipes for offer in able):
            offers = able
        known_keys = self._known_keys[block.digest]
        supplies = [Candidate(self._engine, offer, request, self._shapes_mode, known_keys) for offer in offers]
        everyone, builds = self.offers(call.device), self._builds[block.digest]
        search = Search(self._engine, self._choices, everyone, route, call, call.input_names(cls), position, builds)
        search.settle(supplies)
        if route.supply and route.artifact and not calls_back:
            route.replayable = route.supply.recipe_of(route.artifact.entry).replayable
        return route
