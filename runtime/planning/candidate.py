"""What one backend has, or could build, for one region call."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from ... import __version__, backends
from ...backends import Recipe
from ...contract import digest
from ...contract.messages import BuildTask, Request
from ...contract.sizes import sizes_fit
from ...store import Entry, Key
from .. import host
from ..artifacts.artifact import Artifact
from ..artifacts.guards import Options, patch_names
from ..artifacts.history import Circumstances
from ..builds.jobs import Attempt, BuildRequest, Job
from ..failure import Failure
from . import keys

if TYPE_CHECKING:
    from ..engine import Engine


@dataclass(frozen=True)
class BackendConfig:
    """A backend on one device, as it stands for one sampler run."""

    name: str
    device: torch.device
    recipes: list[Recipe]
    """Those that can be built here, with the owner's flags."""
    key_parts: dict[str, str]
    circumstances: Circumstances
    calls_back: bool = False
    unavailable: Failure | None = None
    """Why nothing can be built. What the cache holds may still run."""


@dataclass
class Found:
    artifact: Artifact | None = None
    foreign: Artifact | None = None
    """One whose guards show that other code is in the way."""
    rejected: Failure | None = None
    changed: str = ""
    """Why an artifact for these very sizes did not serve."""


class Candidate:
    def __init__(
        self, engine: "Engine", offer: BackendConfig, request: Request, shapes_mode: str, known_keys: list[Key]
    ) -> None:
        """`known_keys` are this block's. A run's supplies share the list, which gains the keys that they order."""
        self.offer, self.request = offer, request
        self._engine, self._shapes_mode, self._known_keys = engine, shapes_mode, known_keys
        self._shapes = [shape for shape, _ in request["inputs"]]
        self._parts = {**keys.family_parts(request), "backend": offer.name, **offer.key_parts}
        self._static_key = keys.with_sizes(self._parts, self._shapes)
        siblings = [key for key in known_keys if keys.is_sibling(key, self._parts)]
        # A call that was ordered before is not a change of size.
        earlier = [] if self._static_key in siblings else list(map(keys.pattern_of, siblings))
        self._key = keys.with_sizes(self._parts, keys.choose_pattern(shapes_mode, request, earlier))
        self._dynamic_keys = [
            key
            for key in dict.fromkeys([self._key, *siblings])
            if shapes_mode != "static" and key != self._static_key and keys.admits(keys.pattern_of(key), self._shapes)
        ]
        self._seen: set[str] = set()

    def find(self, options: Options) -> Found:
        found = Found()
        wants_static = self._shapes_mode != "dynamic" or not any(rung.key != self._static_key for rung in self.rungs())
        for key in [self._static_key] * wants_static + self._dynamic_keys:
            for entry in self._entries(key):
                self._seen.add(entry.id)
                if self._consider(entry, options, found):
                    return found
        return found

    def _entries(self, key: Key) -> Iterator[Entry]:
        """Loaded code needs no second look at its checksums, which would cost every run a read of every artifact."""
        held = [artifact for artifact in self._engine.artifacts.values() if artifact.entry.key == key]
        yield from (artifact.entry for artifact in held if artifact.is_fresh)
        for artifact in held:
            artifact.looked_up_at = time.monotonic()
        yield from self._engine.cache.lookup(key)

    def _consider(self, entry: Entry, options: Options, found: Found) -> bool:
        engine = self._engine
        if "declined" in entry.meta and entry.meta["kiln"] != __version__:
            return False
        if not sizes_fit(entry.meta["guards"]["sizes"], self._shapes):
            found.changed = "these sizes are outside what the last build assumed"
            return False
        artifact = engine.artifacts.get(entry.id) or engine.artifacts.setdefault(entry.id, Artifact(entry))
        if miss := artifact.guards.miss(options):
            # If a build from this very process does not match its code, another would not either.
            if miss.foreign or (entry.id in engine.built_here and artifact.guards.code_miss()):
                found.foreign = artifact
            found.changed = miss.reason
            return False
        if rejection := engine.history.rejection(entry):
            # A quarantine is found at the start, when no call is at hand to make a reproducer from.
            if not rejection.reproducer:
                rejection = self.documented(rejection, entry)
                engine.history.reject(entry.id, rejection)
            found.rejected = rejection
            return False
        found.artifact = artifact
        return True

    def _ladder(self) -> list[Attempt]:
        recipes = self.offer.recipes
        if self._key == self._static_key:
            return [self._rung(self._key, recipe) for recipe in recipes]
        static = dict.fromkeys(recipes[:1] + recipes[-1:])
        return [
            *(self._rung(self._key, recipe) for recipe in recipes if recipe.dynamic),
            *(self._rung(self._static_key, replace(recipe, share=recipe.share / 2)) for recipe in static),
        ]

    def _rung(self, key: Key, recipe: Recipe) -> Attempt:
        task: BuildTask = {
            "request": self.request,
            "dynamic": keys.dynamic_dimensions(keys.pattern_of(key)),
            "backend": self.offer.name,
            "recipe": recipe.name,
            "flags": list(recipe.flags),
            "target": self._engine.settings.target,
            "cut": None,
            "precision": self.offer.key_parts["precision"],
        }
        return Attempt(key, recipe, task)

    def _remembered(self, rung: Attempt) -> Failure | None:
        return self._engine.history.failure(rung.key, rung.recipe.name, self.offer.circumstances)

    def rungs(self) -> list[Attempt]:
        """Those that are not known to fail."""
        return [rung for rung in self._ladder() if not self._remembered(rung)]

    def obstacle(self) -> Failure | None:
        """Why there is no point in ordering a build."""
        if failure := self.offer.unavailable or self._engine.outages.of(self.offer.name, self.offer.circumstances):
            return failure
        return None if self.rungs() else self._remembered(self._ladder()[0])

    def build_order(self, options: Options, names: list[str], changed: str) -> BuildRequest:
        rungs = self.rungs()
        name = digest([self._key.digest, patch_names(options)])
        order = self._order(name, rungs[0].recipe.name)
        order.rungs, order.known = rungs, set(self._seen)
        order.why = changed or keys.explain_rebuild(self._key, self.request, names, self._known_keys)
        if self._key not in self._known_keys:
            self._known_keys.append(self._key)
        return order

    def timing_order(self, artifact: Artifact) -> BuildRequest:
        order = self._order(artifact.entry.id, "timing")
        order.to_time = artifact.entry
        return order

    def _order(self, name: str, recipe: str) -> BuildRequest:
        offer = self.offer
        job = Job(offer.name, self.request["region"], recipe)
        return BuildRequest(name, self.request, offer.name, host.worker_setup(offer.device), offer.circumstances, job)

    def recipe_of(self, entry: Entry) -> Recipe:
        """An artifact from another machine's cache may come from a recipe that cannot be built here."""
        name = entry.meta["recipe"]
        return next((recipe for recipe in self.offer.recipes if recipe.name == name), Recipe(name))

    def documented(self, failure: Failure, entry: Entry) -> Failure:
        """The failure of a built artifact, with a reproducer of its build."""
        offer = self.offer
        task = self._rung(entry.key, self.recipe_of(entry)).task
        setup = host.worker_setup(offer.device)
        folder = self._engine.write_reproducer(failure, task, setup, offer.circumstances, offer.key_parts)
        return replace(failure, reproducer=str(folder or ""))

    def reject(self, artifact: Artifact, kind: str, stage: str, cause: str) -> Failure:
        """Never run this artifact again."""
        failure = self.documented(Failure(kind, artifact.backend, artifact.region, stage, cause), artifact.entry)
        self._engine.history.reject(artifact.entry.id, failure)
        self._engine.jobs.add_failed(failure)
        artifact.verified.clear()
        backends.backend(artifact.backend).release_memory()
        return failure
