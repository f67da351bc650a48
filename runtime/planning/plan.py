"""What the planner answers for one kind of region call. Dispatch only carries it out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..artifacts.artifact import Artifact
from ..artifacts.guards import Options
from ..builds.progress import standing
from ..builds.request import JobRequest, State
from ..failure import Failure
from .candidate import Candidate


@dataclass(frozen=True)
class _Settled:
    applies: Callable[[Options], bool] = field(default=lambda _: True, kw_only=True, compare=False)
    """Whether it still holds for a later call of the run, which has these `transformer_options`."""
    awaited: JobRequest | None = field(default=None, kw_only=True, compare=False)
    """The build for want of which the call runs in eager."""
    rivals: Mapping[str, Callable[[], bool]] = field(default_factory=dict, kw_only=True, compare=False)
    """What `auto` could try besides. Each tells whether it is the fastest here, and asks for what it takes to know."""


@dataclass(frozen=True)
class Compiled(_Settled):
    artifact: Artifact
    candidate: Candidate
    only_launches: bool
    """Whether the artifact keeps no memory between calls and calls no Python, as a CUDA graph requires."""
    have_timed: Callable[[], bool] = field(default=lambda: True, kw_only=True, compare=False)
    """Asks the worker to time the artifact against eager, and tells whether that is over."""


@dataclass(frozen=True)
class Eager(_Settled):
    reason: str
    failure: Failure | None = None
    hint: str = ""
    """Follows the reason."""

    @classmethod
    def after(cls, failure: Failure) -> "Eager":
        return cls(failure.explain(), failure)

    @classmethod
    def until(cls, request: JobRequest) -> "Eager":
        if request.is_waited and request.state is State.DONE:
            return cls("what was built for it does not fit this call")
        return cls(standing(request), awaited=request)


@dataclass(frozen=True)
class Descend(_Settled):
    """The block's own code runs in eager, and its heavy parts are planned in its place."""

    reason: str
    failure: Failure | None = None


@dataclass(frozen=True)
class Wait:
    """Pause until this request has ended, and then ask again."""

    request: JobRequest


Settled = Compiled | Eager | Descend
Plan = Settled | Wait
