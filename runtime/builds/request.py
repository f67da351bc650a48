"""What all requests to the worker have in common. `kinds.py` has the type of each kind."""

import abc
import enum
import threading
from dataclasses import dataclass, field
from typing import ClassVar

from ...contract.messages import Request, Setup
from ...store import Entry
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
    """The region is served already, so this can wait for an idle moment."""


@dataclass(eq=False)
class JobRequest(abc.ABC):
    """Once it is submitted, only the queue changes its `state`, `priority` and `job`."""

    compiles: ClassVar[bool] = False
    """Otherwise it runs an artifact that is built already, which takes seconds."""

    name: str
    """Equal for requests that ask for the same thing."""
    call: Request
    backend: str
    setup: Setup
    circumstances: Circumstances
    wants_timing: bool = field(default=False, kw_only=True)
    address: str | None = field(default=None, kw_only=True)
    """Of the node that asked for it first."""
    priority: Priority = field(default=Priority.NEEDED, kw_only=True)
    work: int = field(default=0, kw_only=True)
    """The FLOPs that have run in eager for want of it. The heaviest build goes first."""

    state: State = field(default=State.QUEUED, init=False)
    job: Job = field(init=False)
    since: float = field(default=0.0, init=False)
    """When it was queued, by the queue's clock."""
    spent_s: float = field(default=0.0, init=False)
    failure: Failure | None = field(default=None, init=False)
    """The first one, which later attempts would only obscure."""
    sequel: "JobRequest | None" = field(default=None, init=False)
    """The trial, timing or fallback that it asked for when it ended."""
    twin: "JobRequest | None" = field(default=None, init=False)
    """For a draft, the real build of the same block. Cancelling the draft cancels that too."""
    ended: threading.Event = field(default_factory=threading.Event, init=False)

    def __post_init__(self) -> None:
        self.job = self.next_job()

    def next_job(self) -> Job:
        return Job(self.backend, self.call["region"], self.method)

    @property
    @abc.abstractmethod
    def method(self) -> str:
        """What the list of jobs calls its next one: a recipe, "trial", "timing" or "rehearsal"."""

    @property
    @abc.abstractmethod
    def device_bytes(self) -> int:
        """The VRAM that must be free for its next job, if that `uses_device_memory`."""

    @property
    @abc.abstractmethod
    def least_ram_bytes(self) -> int:
        """Under a lower cap its next job would most likely be ended."""

    @property
    def artifacts(self) -> list[Entry]:
        """Those that the worker needs for it."""
        return []

    @property
    def has_another_try(self) -> bool:
        """After a job of it has failed."""
        return False

    @property
    def may_unload_models(self) -> bool:
        """Whether it needs so much VRAM that it would never find room between prompts otherwise."""
        return True

    @property
    def needs_idle(self) -> bool:
        """Whether its next job cannot run beside a prompt."""
        return self.uses_device_memory

    def after(self, entry: Entry) -> "JobRequest | None":
        """What is still to do for the artifact that this request has built or run."""
        return None

    @property
    def has_ended(self) -> bool:
        return self.state in (State.DONE, State.FAILED, State.CANCELLED)

    @property
    def is_waited(self) -> bool:
        return self.priority is Priority.WAITED

    @property
    def is_for_gpu(self) -> bool:
        return self.call["device"] != "cpu"

    @property
    def uses_device_memory(self) -> bool:
        """In its next job."""
        return self.is_for_gpu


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
    """Or tried, or timed."""
    falls_back: bool = False
    """Whether the same attempt is now made on the card, so that this failure is not the request's."""
