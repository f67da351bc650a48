"""The way that one kind of region call takes during a sampler run."""

from collections.abc import Callable
from dataclasses import dataclass

from ..artifacts.artifact import Artifact, Verification
from ..artifacts.guards import Options
from ..failure import Failure
from .candidate import Candidate


def _always(_: Options) -> bool:
    return True


@dataclass(eq=False)
class Plan:
    """With an artifact the call runs compiled. Without one it runs in eager, and `reason` says why."""

    region: str
    sizes: str = ""
    reason: str = ""
    artifact: Artifact | None = None
    supply: Candidate | None = None
    descends: bool = False
    """Whether the block's parts are compiled in its place."""
    replayable: bool = False
    """Whether the artifact may run as a CUDA graph."""
    failure: Failure | None = None
    applies: Callable[[Options], bool] = _always
    verification: Verification | None = None
    speedup: float | None = None
    """As timed for `auto`."""
    compiled_calls: int = 0
    eager_calls: int = 0

    def fall_back(self, reason: str, failure: Failure | None = None) -> None:
        self.artifact, self.reason, self.failure = None, reason, failure
