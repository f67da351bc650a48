"""The plans of one run, each with the calls that took it."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from ..artifacts.artifact import Artifact
from ..artifacts.trust import Verification
from ..planning.plan import Compiled, Descend, Eager, Settled


@dataclass(eq=False)
class Tally:
    region: str
    sizes: str
    plan: Settled
    verification: Verification | None = None
    """Set by the first call of the run that goes through the artifact."""
    note: str = ""
    """Why calls ran in eager although the plan is a compiled one."""
    flops: int = 0
    """Of one call."""
    compiled_calls: int = 0
    eager_calls: int = 0

    @property
    def is_unseen(self) -> bool:
        """Whether its artifact runs on the strength of comparisons at other sizes."""
        return isinstance(self.plan, Compiled) and self.verification is not None and self.verification.error is None

    def change_to(self, plan: Eager | Descend) -> None:
        """For the same calls as before, and for the rest of the run."""
        self.plan = replace(plan, applies=self.plan.applies)


class Tallies:
    def __init__(self) -> None:
        self._by_block: dict[Hashable, dict[Hashable, list[Tally]]] = {}
        self._unplanned: dict[tuple[str, str], Tally] = {}

    def of_block(self, digest: str, weights: Hashable) -> dict[Hashable, list[Tally]]:
        """By the kind of call. Equal blocks share them."""
        return self._by_block.setdefault((digest, weights), {})

    def unplanned(self, region: str, plan: Eager | Descend) -> Tally:
        """Of calls that cannot even be described to the worker."""
        if (region, plan.reason) not in self._unplanned:
            self._unplanned[region, plan.reason] = Tally(region, "", plan)
        return self._unplanned[region, plan.reason]

    def using(self, artifact: Artifact) -> list[Tally]:
        return [tally for tally in self if isinstance(tally.plan, Compiled) and tally.plan.artifact is artifact]

    def __iter__(self) -> Iterator[Tally]:
        for by_call in self._by_block.values():
            for tallies in by_call.values():
                yield from tallies
        yield from self._unplanned.values()
