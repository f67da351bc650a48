"""One call's way to its plan: take an artifact that is ready, ask for builds, trials and timings, or wait."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from ..artifacts.artifact import Artifact
from ..artifacts.guards import Options, patch_names
from ..builds.queue import BuildQueue
from ..builds.request import JobRequest, Priority, State
from ..failure import Failure
from ..options import AUTO, NodeOptions
from .backend_config import BackendConfig
from .candidate import Candidate, Found
from .plan import Compiled, Descend, Eager, Plan, Wait

_BUILDS_PER_REGION = 8
"""In one run. More would mean that an argument changes with every call."""
_WORTH_USING = 1.02
_WINS_BY = 1.03


@dataclass(frozen=True)
class CallSite:
    title: str
    options: Options
    input_names: list[str]
    position: str
    builds: Counter[str]
    """By position, how many this kind of block has asked for in the run."""
    address: str | None = None
    is_thorough: bool = False
    """Whether `auto` is to time all that it builds."""
    goes_last: bool = False
    """Whether its builds come after those of all other models."""


class CallPlanner:
    """It never blocks. After a `Wait` it is asked again, and it waits for nothing twice."""

    def __init__(
        self,
        node: NodeOptions,
        queue: BuildQueue,
        configs: list[BackendConfig],
        candidates: list[Candidate],
        site: CallSite,
        misses: set[str] | None,
    ) -> None:
        """`configs` are all, the likeliest first, whether or not they can serve this call.

        With `misses`, nothing is built, and a call that finds no artifact is noted there.
        """
        self._node, self._queue, self._configs = node, queue, configs
        self._candidates, self._site, self._misses = candidates, site, misses
        self._builds: dict[Candidate, JobRequest] = {}
        self._trials: dict[Artifact, JobRequest] = {}
        self._timings: set[Artifact] = set()

    def plan(self) -> Plan:
        plan = self._look()
        if isinstance(plan, Eager):
            patches = patch_names(self._site.options)
            return replace(self._with_what_to_install(plan), applies=lambda options: patch_names(options) == patches)
        return plan

    def _with_what_to_install(self, plan: Eager) -> Eager:
        """However another backend fares in its place, the user learns what the likeliest one lacks."""
        likeliest = self._configs[0]
        lack = likeliest.unavailable
        if lack is None or not likeliest.missing or plan.failure is lack or self._misses is not None:
            return plan
        # The text goes on after the command, which would otherwise be copied with a full stop.
        hint = f"{likeliest.name} cannot be tried: {lack.cause}. {lack.remedy}\nIt is usually the fastest backend"
        if plan.failure:
            return Eager.after(replace(plan.failure, advice=f"{plan.failure.remedy}\n{hint}."))
        return replace(plan, hint=f", and {hint}")

    def _has_won(self, rival: Candidate) -> bool:
        """Asks for the rival's build, and for the timings that will tell."""
        found = {candidate: candidate.find(self._site.options) for candidate in self._candidates}
        if found[rival].is_empty and not self._obstacle(rival):
            self._ask_for_build(rival, found[rival], is_spare=True, is_rival=True)
        ready = {each: result.artifact for each, result in found.items() if result.artifact}
        ready = {
            each: artifact for each, artifact in ready.items() if not (artifact.declined or each.awaits_trial(artifact))
        }
        are_timed = [self._have_timed(*pair) for pair in ready.items()]
        speedups = {each: each.speedup(artifact) or 0 for each, artifact in ready.items()}
        return all(are_timed) and speedups.pop(rival, 0) > _WINS_BY * max([1, *speedups.values()])

    def _have_timed(self, candidate: Candidate, artifact: Artifact) -> bool:
        if artifact in self._timings:
            return False
        if self._misses is not None or candidate.speedup(artifact) is not None or candidate.timing_failure(artifact):
            return True
        self._timings.add(artifact)
        self._submit(candidate.timing_request(artifact), Priority.SPARE)
        return False

    def build_ahead(self) -> None:
        """For a call that may come later. The likeliest backend builds it when nothing else is to do."""
        candidate = next((each for each in self._candidates if not each.obstacle()), None)
        if candidate is not None and self._misses is None:
            found = candidate.find(self._site.options)
            if found.is_empty:
                self._ask_for_build(candidate, found, is_spare=True)

    def _look(self) -> Plan:
        found = {candidate: candidate.find(self._site.options) for candidate in self._candidates}
        if descend := self._sign_to_descend(found):
            return descend
        ready = {
            each: result.artifact for each, result in found.items() if result.artifact and not result.artifact.declined
        }
        obstacles = {
            each: result.rejected or self._obstacle(each) for each, result in found.items() if not result.artifact
        }
        # What else might be faster is tried after the run, as a rival. For another machine, nothing can be timed.
        able = (each for each, obstacle in obstacles.items() if not (obstacle or each.is_exact_twin))
        needed = None if ready and not self._configs[0].target else next(able, None)

        reason = ""
        if self._misses is not None:
            reason = "it is not in the cache, and the setting mode is cache-only"
            if not ready:
                self._misses.add(self._site.title)
        elif needed and not self._builds and self._site.builds[self._site.position] >= _BUILDS_PER_REGION:
            reason = "its arguments keep changing"
        elif needed:
            if needed not in self._builds:
                # A sampler that waits asks for the next one itself.
                fallback = None if self._node.waits or self._configs[0].target else next(able, None)
                request = self._ask_for_build(needed, found[needed], is_spare=False, fallback=fallback)
                if self._node.waits:
                    return Wait(request)
            return Eager.until(self._builds[needed])

        if ready and (target := self._configs[0].target):
            return Eager(f"it is built for {target}, not for this machine")
        if ready:
            return self._after_trials(ready)
        return Eager(reason) if reason else self._after_failures(obstacles)

    def _obstacle(self, candidate: Candidate) -> Failure | None:
        request = self._builds.get(candidate)
        return (request.failure if request and request.state is State.FAILED else None) or candidate.obstacle()

    def _sign_to_descend(self, found: dict[Candidate, Found]) -> Descend | None:
        """What stops a trace stops it for every backend, unless it is a call into Python that another can make."""
        fitting = [result.artifact for result in found.values() if result.artifact]
        if any(not artifact.declined for artifact in fitting):
            return None
        may_call_back = any(each.config.calls_back and not self._obstacle(each) for each in found)
        declined = [artifact for artifact in fitting if not (artifact.calls_back and may_call_back)]
        if (sign := next(filter(None, [*declined, *(result.foreign for result in found.values())]), None)) is None:
            return None
        guards = sign.guards
        miss = guards.miss(self._site.options)
        return Descend(
            miss.reason if miss else str(sign.declined), applies=lambda options: guards.miss(options) == miss
        )

    def _after_failures(self, obstacles: dict[Candidate, Failure | None]) -> Eager | Descend:
        failures = [each for each in (*obstacles.values(), *(config.unavailable for config in self._configs)) if each]
        # That one backend is not installed matters less than why another failed.
        failure = min(failures, key=lambda failure: failure.stage == "probe")
        return Descend(failure.explain(), failure) if failure.is_untraced else Eager.after(failure)

    def _ask_for_build(
        self,
        candidate: Candidate,
        found: Found,
        *,
        is_spare: bool,
        is_rival: bool = False,
        fallback: Candidate | None = None,
    ) -> JobRequest:
        site = self._site
        request = candidate.build_request(site.options, site.input_names, found.changed)
        request.wants_timing = (site.is_thorough or is_rival) and not candidate.config.target
        if self._node.backend == AUTO and not is_spare:
            request.guesses = list(candidate.requests_for_other_batches(site.options, site.input_names))
        if fallback is not None:
            request.fallback = fallback.build_request(site.options, site.input_names, "")
            request.fallback.address, request.fallback.wants_timing = site.address, request.wants_timing
        site.builds[site.position] += not is_spare
        in_background = Priority.SPARE if site.goes_last else Priority.NEEDED
        priority = Priority.SPARE if is_spare else Priority.WAITED if self._node.waits else in_background
        self._builds[candidate] = self._submit(request, priority)
        return self._builds[candidate]

    def _submit(self, request: JobRequest, priority: Priority) -> JobRequest:
        request.address, request.priority = self._site.address, priority
        return self._queue.submit(request)

    def _after_trials(self, ready: dict[Candidate, Artifact]) -> Plan:
        """No artifact is loaded here before it has run in a worker."""
        tried = {candidate: artifact for candidate, artifact in ready.items() if not candidate.awaits_trial(artifact)}
        untried = {candidate: artifact for candidate, artifact in ready.items() if candidate not in tried}
        for candidate, artifact in untried.items():
            if artifact not in self._trials:
                request, waits = candidate.trial_request(artifact), self._node.waits and not tried
                request.wants_timing = self._site.is_thorough
                self._trials[artifact] = self._submit(request, Priority.WAITED if waits else Priority.NEEDED)
                # If the trial fails, the build that may have led here is asked for again, on the card.
                self._builds.pop(candidate, None)
                if waits:
                    return Wait(self._trials[artifact])
        if tried:
            return self._choose(tried)
        trial = self._trials[next(iter(untried.values()))]
        return Eager.after(trial.failure) if trial.failure else Eager.until(trial)

    def _choose(self, ready: dict[Candidate, Artifact]) -> Plan:
        """The likeliest, unless `auto` has had reason to time it. Then it is the fastest, which may be eager."""
        best = next(iter(ready))
        if self._node.backend != AUTO:
            return self._adopt(best, ready[best])
        plan: Plan | None = None
        if best.speedup(ready[best]) is not None:
            speedups = {candidate: candidate.speedup(artifact) or 0 for candidate, artifact in ready.items()}
            best = max(speedups, key=speedups.__getitem__)
            if speedups[best] < _WORTH_USING:
                plan = Eager(self._why_not_faster(best))
        plan = plan or self._adopt(best, ready[best])
        if isinstance(plan, Wait) or self._misses is not None:
            return plan
        rivals = {each.name: partial(self._has_won, each) for each in self._candidates[1:] if each.config.recipes}
        return replace(plan, rivals=rivals)

    def _why_not_faster(self, best: Candidate) -> str:
        reason, likeliest = f"{best.config.name} was not faster than eager", self._configs[0]
        if (lack := likeliest.unavailable) and not likeliest.missing:
            reason += f", and {likeliest.name} cannot be tried: {lack.cause}"
        return reason

    def _adopt(
        self,
        candidate: Candidate,
        artifact: Artifact,
    ) -> Plan:
        try:
            if failure := candidate.load(artifact):
                return Eager.after(failure)
        except FileNotFoundError:
            return self._look()
        only_launches = candidate.recipe_of(artifact.entry).replayable and not artifact.calls_back
        have_timed = partial(self._have_timed, candidate, artifact)
        return Compiled(artifact, candidate, only_launches, applies=artifact.guards.hold, have_timed=have_timed)
