"""What one backend has, or could build, for one region call."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ... import __version__, backends
from ...backends import Recipe
from ...contract import digest
from ...contract.messages import BuildTask, Request
from ...contract.packs import source_digest
from ...contract.sizes import sizes_fit
from ...contract.values import Spec
from ...store import Entry, Key, StoreError
from .. import host
from ..artifacts.artifact import Artifact
from ..artifacts.guards import Options, changed_attribute, patch_names
from ..artifacts.history import History
from ..artifacts.library import Library
from ..builds.circuit_breaker import CircuitBreaker
from ..builds.failure_log import FailureLog
from ..builds.kinds import WITHOUT_CARD, Attempt, BuildRequest, Rehearsal, RehearsalRequest, TimingRequest, TrialRequest
from ..failure import Failure
from . import keys
from .backend_config import BackendConfig, card_device


@dataclass(frozen=True)
class Records:
    """Where a candidate looks up what was built and what went wrong, and notes what goes wrong."""

    library: Library
    history: History
    breaker: CircuitBreaker
    failures: FailureLog
    unimportable: dict[str, str] = field(default_factory=dict)
    """By its module's name, why no worker can import a pack's file. That holds for all its classes at every size."""


@dataclass
class Found:
    artifact: Artifact | None = None
    foreign: Artifact | None = None
    """One whose guards show that other code is in the way."""
    rejected: Failure | None = None
    changed: str = ""
    """Why an artifact for these very sizes did not serve."""

    @property
    def is_empty(self) -> bool:
        return not (self.artifact or self.foreign or self.rejected)


class Candidate:
    def __init__(
        self,
        records: Records,
        config: BackendConfig,
        call: Request,
        attributes: Mapping[str, Mapping[str, Spec]],
        known_keys: list[Key],
        *,
        is_exact_twin: bool = False,
    ) -> None:
        """`known_keys` are this block's. A run's candidates share the list, which gains the keys that they ask for.

        An exact twin is for one size, beside a candidate of the same backend that is for all.
        """
        self.is_exact_twin, self.name = is_exact_twin, config.name + " at exact sizes" * is_exact_twin
        self.config, self._call, self._attributes = config, call, attributes
        self._records, self._known_keys = records, known_keys
        self._shapes = [shape for shape, _ in call["inputs"]]
        parts = {**keys.family_parts(call), "backend": config.name, **config.key_parts}
        self._static_key = keys.with_sizes(parts, self._shapes)
        siblings = [key for key in known_keys if keys.is_sibling(key, parts)]
        # A call that was asked for before is not a change of size.
        earlier = [] if self._static_key in siblings else list(map(keys.pattern_of, siblings))
        self._key = keys.with_sizes(parts, keys.choose_pattern(config.shapes, call, earlier))
        self._dynamic_keys = [
            key
            for key in dict.fromkeys([self._key, *siblings])
            if config.shapes != "static" and key != self._static_key and keys.admits(keys.pattern_of(key), self._shapes)
        ]
        self._seen: set[str] = set()

    def requests_for_other_batches(self, options: Options, names: list[str]) -> Iterator[BuildRequest]:
        """To follow this call's own build, unless its artifact turns out to take their batch too."""
        for call in keys.at_other_batches(self._call) if self.config.shapes == "dynamic" else ():
            other = Candidate(self._records, self.config, call, self._attributes, self._known_keys)
            # A guess that cannot be built is not worth a second recipe, or a build for one size.
            if other.obstacle() or other.find(options).artifact or other.attempts()[0] != other._ladder()[0]:
                continue
            request = other.build_request(options, names, "another batch or cfg may follow")
            request.attempts, request.other_keys, request.is_optional = request.attempts[:1], [self._key], True
            yield request

    def find(self, options: Options) -> Found:
        found = Found()
        for key in self._keys_to_try():
            for entry in self._records.library.entries(key):
                self._seen.add(entry.id)
                if self._consider(entry, options, found):
                    return found
        return found

    def _keys_to_try(self) -> Iterator[Key]:
        """Where code for all sizes is wanted, that for these sizes serves only if no other can be built."""
        if self.config.shapes != "dynamic":
            yield self._static_key
        yield from self._dynamic_keys
        is_last_resort = self.config.shapes == "dynamic" and any(self._records.library.entries(self._static_key))
        if is_last_resort and all(each.key == self._static_key for each in self.attempts()):
            yield self._static_key

    def _consider(self, entry: Entry, options: Options, found: Found) -> bool:
        library, history = self._records.library, self._records.history
        if "declined" in entry.meta and entry.meta["kiln"] != __version__:
            return False
        if "unimportable" in entry.meta:
            module, source = entry.meta["unimportable"]
            if source != source_digest(module):
                return False
            self._records.unimportable[module] = entry.meta["declined"]
        if misfit := self._misfit(entry):
            found.changed = misfit
            return False
        if history.awaits_trial(entry) and not self.config.target and self._remembered(entry.key, WITHOUT_CARD):
            return False
        artifact = library.artifact(entry, history)
        if miss := artifact.guards.miss(options):
            # If a build from this very process does not match its code, another of its kind would not either.
            is_hopeless = library.was_built_here(entry) and artifact.guards.code_miss()
            if is_hopeless and not miss.foreign and "trial" in entry.meta:
                if self.config.target:
                    # ComfyUI rightly defines some functions in another way here than on the card.
                    found.artifact = artifact
                    return True
                self._note_need_of_card(entry, miss.reason)
            elif miss.foreign or is_hopeless:
                found.foreign = artifact
            found.changed = miss.reason
            return False
        if rejection := history.rejection(entry, host.surroundings()):
            # A quarantine is found at the start, when no call is at hand to make a reproducer from.
            if not rejection.reproducer and rejection.kind == "crash":
                rejection = self.with_reproducer(rejection, entry)
                history.reject(entry.id, rejection)
            found.rejected = rejection
            return False
        found.artifact = artifact
        return True

    def _note_need_of_card(self, entry: Entry, cause: str) -> None:
        if not self._remembered(entry.key, WITHOUT_CARD):
            failure = Failure("mismatch", self.config.name, self._call["region"], "export", cause)
            self._records.history.note_failure(entry.key, WITHOUT_CARD, failure, self.config.circumstances)

    def _misfit(self, entry: Entry) -> str | None:
        """Why it is not for this block at these sizes. It reads plain data only, so any thread may ask."""
        guards = entry.meta["guards"]
        if not sizes_fit(guards["sizes"], self._shapes):
            return "these sizes are outside what the last build assumed"
        name = changed_attribute(guards, self._attributes)
        return name and f"its attribute {name} changed"

    def _ladder(self) -> list[Attempt]:
        recipes = self.config.recipes
        if self._key == self._static_key:
            return [self._attempt(self._key, recipe) for recipe in recipes]
        static = dict.fromkeys(recipes[:1] + recipes[-1:])
        return [
            *(self._attempt(self._key, recipe) for recipe in recipes if recipe.dynamic),
            *(self._attempt(self._static_key, replace(recipe, share=recipe.share / 2)) for recipe in static),
        ]

    def _attempt(self, key: Key, recipe: Recipe) -> Attempt:
        task: BuildTask = {
            "request": self._call,
            "dynamic": keys.dynamic_dimensions(keys.pattern_of(key)),
            "backend": self.config.name,
            "recipe": recipe.name,
            "flags": list(recipe.flags),
            "target": self.config.target,
            "cut": None,
            "precision": self.config.key_parts["precision"],
        }
        if (
            recipe.any_batch
            and self.config.shapes == "dynamic"
            and any(shape[0] is None for shape in keys.pattern_of(key) if shape[1:])
        ):
            task["any_batch"] = True
        card = self.config.card if recipe.builds_without_card else None
        if card and (self.config.target or not self._remembered(key, WITHOUT_CARD)):
            task["card"], task["request"] = card, {**self._call, "device": str(card_device(self.config.device))}
        return Attempt(key, recipe, task)

    def _remembered(self, key: Key, recipe: str) -> Failure | None:
        return self._records.history.failure(key, recipe, self.config.circumstances)

    def _known_failure(self, attempt: Attempt) -> Failure | None:
        without_card = self._remembered(attempt.key, WITHOUT_CARD) if attempt.is_without_card else None
        return without_card or self._remembered(attempt.key, attempt.recipe.name)

    def attempts(self) -> list[Attempt]:
        """Those that are not known to fail."""
        return [attempt for attempt in self._ladder() if not self._known_failure(attempt)]

    def obstacle(self) -> Failure | None:
        """Why there is no point in asking for a build."""
        config = self.config
        if failure := config.unavailable or self._records.breaker.of(config.name, config.circumstances):
            return failure
        return None if self.attempts() or not config.recipes else self._known_failure(self._ladder()[0])

    def awaits_trial(self, artifact: Artifact) -> bool:
        return self._records.history.awaits_trial(artifact.entry)

    def speedup(self, artifact: Artifact) -> float | None:
        return self._records.history.speedup(artifact.entry)

    def timing_failure(self, artifact: Artifact) -> Failure | None:
        return self._remembered(artifact.entry.key, "timing")

    def build_request(self, options: Options, names: list[str], changed: str) -> BuildRequest:
        name = digest([self._key.digest, patch_names(options), self._attributes])
        request, seen = self._request(name, self.attempts()), set(self._seen)
        request.is_served_by = lambda entry: "handle" in entry.meta and not (entry.id in seen or self._misfit(entry))
        request.why = changed or keys.explain_rebuild(self._key, self._call, names, self._known_keys)
        if self._key not in self._known_keys:
            self._known_keys.append(self._key)
        return request

    def trial_request(self, artifact: Artifact) -> TrialRequest:
        return TrialRequest.following(self._request("", []), artifact.entry)

    def timing_request(self, artifact: Artifact) -> TimingRequest:
        return TimingRequest.following(self._request("", []), artifact.entry)

    def rehearsal(self, rehearsal: Rehearsal) -> RehearsalRequest | Failure | None:
        """None if the worker has survived such a recording. Otherwise how it failed, or the request that will tell."""
        config, entry, name = self.config, rehearsal.entries[0], f"rehearsal of {rehearsal.kind}"
        setup = host.worker_setup(config.device)
        request = RehearsalRequest(name, self._call, config.name, setup, config.circumstances, entry, rehearsal)
        if self._records.history.is_rehearsed(entry, request.name_in_history):
            return None
        return self._remembered(entry.key, request.name_in_history) or request

    def _request(self, name: str, attempts: list[Attempt]) -> BuildRequest:
        config = self.config
        setup = host.worker_setup(config.device)
        return BuildRequest(name, self._call, config.name, setup, config.circumstances, attempts)

    def recipe_of(self, entry: Entry) -> Recipe:
        """An artifact from another machine's cache may come from a recipe that cannot be built here."""
        name = entry.meta["recipe"]
        return next((recipe for recipe in self.config.recipes if recipe.name == name), Recipe(name))

    def load(self, artifact: Artifact) -> Failure | None:
        """Raises FileNotFoundError if another process has just evicted it."""
        try:
            self._records.library.load(artifact, self.config.device)
        except StoreError as error:
            return Failure("disk", artifact.backend, artifact.region, "load", str(error))
        except Exception as error:
            if not artifact.entry.seems_present():
                raise FileNotFoundError(artifact.entry.path) from error
            cause = f"{type(error).__name__}: {error}"
            # Neither a lack of memory nor a missing runtime is the artifact's fault.
            if host.is_out_of_memory(error) or isinstance(error, (ImportError, OSError)):
                kind = "memory" if host.is_out_of_memory(error) else "unavailable"
                return Failure(kind, artifact.backend, artifact.region, "load", cause)
            return self.reject(artifact, "crash", "load", cause)
        return None

    def with_reproducer(self, failure: Failure, entry: Entry) -> Failure:
        """The failure of a built artifact, with a reproducer of its build."""
        config = self.config
        # On the card, a replay runs what it has built.
        task = self._attempt(entry.key, self.recipe_of(entry)).on_card().task
        setup = host.worker_setup(config.device)
        return self._records.failures.with_reproducer(failure, task, setup, config.circumstances, config.key_parts)

    def reject(self, artifact: Artifact, kind: str, stage: str, cause: str) -> Failure:
        """Never run this artifact again. A mismatch while other code changes torch holds only as long as that lasts."""
        surroundings = sorted(host.surroundings()) if kind == "mismatch" else []
        failure = Failure(kind, artifact.backend, artifact.region, stage, cause)
        if surroundings:
            advice = f"Other code has replaced {', '.join(surroundings[:3])}. Without that, Kiln tries it again."
            failure = replace(failure, advice=advice)
        failure = self.with_reproducer(failure, artifact.entry)
        self._records.history.reject(artifact.entry.id, failure, surroundings)
        self._records.failures.add(failure)
        artifact.trust.forget()
        backends.backend(artifact.backend).release_memory()
        return failure

    def quarantine(self, artifact: Artifact, cause: str) -> None:
        """For a fault after which this process can use the device no more, so it touches files only."""
        cause = f"the GPU faulted while it ran ({cause}), so the artifact is in quarantine"
        advice = "Restart ComfyUI. Then choose another backend, or run `kiln retry` to build it anew."
        failure = Failure("crash", artifact.backend, artifact.region, "run", cause, advice)
        self._records.history.reject(artifact.entry.id, failure)
        self._records.history.announce_at_next_start(artifact.entry.id, failure)
        self._records.failures.add(failure)
        self._records.failures.warn(failure)
