"""What a region call needs from the worker: a build, or the timing of an artifact."""

import enum
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from ...backends import Recipe
from ...contract.messages import BuildTask, Request, Setup
from ...store import Entry, Key
from ..artifacts.cache import GB
from ..artifacts.history import Circumstances
from ..failure import Failure
from .jobs import Job


class State(enum.Enum):
    QUEUED = enum.auto()
    BLOCKED = enum.auto()
    """Another server is building the same thing."""
    RUNNING = enum.auto()
    CANCELLING = enum.auto()
    """Its worker is not gone yet."""
    DONE = enum.auto()
    FAILED = enum.auto()
    CANCELLED = enum.auto()


class Priority(enum.IntEnum):
    WAITED = 0
    """A sampler is paused for it."""
    NEEDED = 1
    SPARE = 2
    """Another backend serves the region already, so this can wait for an idle moment."""


@dataclass(frozen=True)
class Attempt:
    key: Key
    recipe: Recipe
    task: BuildTask


@dataclass(eq=False)
class BuildRequest:
    """Once it is submitted, only the queue changes its `state`, `priority` and `job`."""

    name: str
    """Equal for requests that ask for the same thing."""
    call: Request
    backend: str
    setup: Setup
    circumstances: Circumstances
    attempts: list[Attempt] = field(default_factory=list)
    """Those still to make, in turn. A timing has none."""
    to_time: Entry | None = None
    is_served_by: Callable[[Entry], bool] = lambda _: False
    """Whether an entry that has appeared in the store meanwhile makes the build needless."""
    why: str = ""
    """What changed since an earlier build of this region."""
    wants_timing: bool = False
    position: str = ""
    node_id: str | None = None
    priority: Priority = Priority.NEEDED

    state: State = field(default=State.QUEUED, init=False)
    job: Job = field(init=False)
    since: float = field(default=0.0, init=False)
    """When it was queued, by the queue's clock."""
    spent_s: float = field(default=0.0, init=False)
    failure: Failure | None = field(default=None, init=False)
    """The first one, which later attempts would only obscure."""
    ended: threading.Event = field(default_factory=threading.Event, init=False)

    def __post_init__(self) -> None:
        self.job = self.next_job()

    def next_job(self) -> Job:
        return Job(self.backend, self.call["region"], self.attempts[0].recipe.name if self.attempts else "timing")

    def timing_of(self, entry: Entry) -> "BuildRequest":
        """Named after the artifact, so that all who want it timed share one request."""
        return replace(self, name=entry.id, attempts=[], to_time=entry, wants_timing=False, priority=Priority.NEEDED)

    @property
    def is_waited(self) -> bool:
        return self.priority is Priority.WAITED

    @property
    def uses_device_memory(self) -> bool:
        return self.call["device"] != "cpu"

    @property
    def device_bytes(self) -> int:
        """A guess: the worker's context, the weights and a few times the activations."""
        return GB + 2 * _size(self.call["weights"]) + 24 * _size(self.call["inputs"])


def _size(layouts: list[tuple[list[int], str]]) -> int:
    return sum(math.prod(shape) * int(getattr(torch, dtype).itemsize) for shape, dtype in layouts)


@dataclass(frozen=True)
class JobResult:
    """What the runner tells the queue."""

    class Kind(enum.Enum):
        DONE = enum.auto()
        FAILED = enum.auto()
        INTERRUPTED = enum.auto()
        BLOCKED = enum.auto()
        DROPPED = enum.auto()
        """Not tried, because of a failure that holds for the whole backend."""

    kind: Kind
    failure: Failure | None = None
    built: Entry | None = None
