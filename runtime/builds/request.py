"""What a region call needs from the worker: a build, or the trial, timing or rehearsal of an artifact."""

import enum
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from ...backends import Recipe
from ...contract import digest
from ...contract.messages import BuildTask, Request, Setup, TrialPlan
from ...contract.tape import Tape
from ...store import Entry, Key
from ..artifacts.cache import GB
from ..artifacts.history import Circumstances
from ..failure import Failure
from .jobs import Job

WITHOUT_CARD = "without the card"
"""In place of a recipe's name in the history, for what went wrong with a described card and may go well on the card."""
_CONTEXT_BYTES = GB // 2
"""A guess at what a process takes on a card before its first tensor, with cuBLAS and cuDNN."""
WORKER_RAM_BYTES = 3 * GB // 2
"""For torch, ComfyUI and a compiler. A worker on fake tensors holds 0.9 GB after a build."""
_CUDA_RAM_BYTES = GB
"""A guess at what CUDA's libraries add to that."""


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


@dataclass(frozen=True)
class Attempt:
    key: Key
    recipe: Recipe
    task: BuildTask

    @property
    def is_without_card(self) -> bool:
        return "card" in self.task

    def on_card(self) -> "Attempt":
        task = self.task.copy()
        task.pop("card", None)
        return replace(self, task=task)


@dataclass(frozen=True)
class Rehearsal:
    """A step or a call that the worker is to record as a CUDA graph."""

    tape: Tape
    entries: list[Entry]
    """Those of the tape's artifacts."""
    need_bytes: int
    """The most that its program allocates."""

    @property
    def kind(self) -> str:
        """Equal for tapes that call the same artifacts and ops on the same dtypes, at whatever sizes."""
        ops, dtypes = {name for name, *_ in self.tape["entries"]}, {dtype for *_, dtype in self.tape["givens"]}
        return digest([sorted(entry.id for entry in self.entries), sorted(ops), sorted(dtypes)])

    @property
    def device_bytes(self) -> int:
        """Made-up weights of one shape share their memory, and are made in fp32."""
        layouts = {(tuple(shape), dtype) for _, shape, _, dtype in self.tape["givens"]}
        sizes = [_size([(list(shape), dtype)]) for shape, dtype in layouts]
        return sum(sizes) + 2 * max(sizes) + 3 * self.need_bytes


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
    """Those still to make, in turn. A trial or a timing has none."""
    to_try: Entry | None = None
    rehearsal: Rehearsal | None = None
    """With it, the trial is that of recording a CUDA graph."""
    to_time: Entry | None = None
    is_served_by: Callable[[Entry], bool] = lambda _: False
    """Whether an entry that has appeared in the store meanwhile makes the build needless."""
    other_keys: Sequence[Key] = ()
    """Under which such an entry may appear too."""
    is_optional: bool = False
    """Whether it is a draft, or for a call that has not been seen. That the block refuses it is then no failure."""
    why: str = ""
    """What changed since an earlier build of this region."""
    wants_timing: bool = False
    guesses: Sequence["BuildRequest"] = ()
    """Builds for calls that may follow. Those that its artifact does not serve are asked for when it is done."""
    fallback: "BuildRequest | None" = None
    """The next backend's build, which is asked for if every attempt of this one fails."""
    twin: "BuildRequest | None" = None
    """For a draft, the real build of the same block. Cancelling the draft cancels that too."""
    address: str | None = None
    """Of the node that asked for it first."""
    work: int = 0
    """The FLOPs that have run in eager for want of it. The heaviest build goes first."""
    priority: Priority = Priority.NEEDED

    state: State = field(default=State.QUEUED, init=False)
    job: Job = field(init=False)
    since: float = field(default=0.0, init=False)
    """When it was queued, by the queue's clock."""
    spent_s: float = field(default=0.0, init=False)
    failure: Failure | None = field(default=None, init=False)
    """The first one, which later attempts would only obscure."""
    sequel: "BuildRequest | None" = field(default=None, init=False)
    """The trial, timing or fallback that it asked for when it ended."""
    ended: threading.Event = field(default_factory=threading.Event, init=False)

    def __post_init__(self) -> None:
        self.job = self.next_job()

    def next_job(self) -> Job:
        run = "rehearsal" if self.rehearsal else "trial" if self.to_try else "timing"
        return Job(self.backend, self.call["region"], self.attempts[0].recipe.name if self.attempts else run)

    def after(self, entry: Entry) -> "BuildRequest | None":
        """What is still to do for the artifact that this request has built, tried or timed."""
        if self.attempts and self.attempts[0].is_without_card:
            return None if self.attempts[0].task["target"] else self.trial_of(entry)
        return self.timing_of(entry) if self.wants_timing else None

    def rehearsal_of(self, rehearsal: Rehearsal) -> "BuildRequest":
        return replace(self.trial_of(rehearsal.entries[0]), name=f"rehearsal of {rehearsal.kind}", rehearsal=rehearsal)

    @property
    def rehearsal_name(self) -> str:
        """In the history. What one allocator survives, another may not."""
        return f"{self.name} under {self.setup.get('allocator')}"

    def trial_of(self, entry: Entry) -> "BuildRequest":
        name, priority = f"trial of {entry.id}", self._next_priority
        return replace(self, name=name, attempts=[], to_try=entry, priority=priority, fallback=None)

    def timing_of(self, entry: Entry) -> "BuildRequest":
        """Named after the artifact, so that all who want it timed share one request."""
        return replace(
            self,
            name=entry.id,
            attempts=[],
            to_try=None,
            to_time=entry,
            wants_timing=False,
            fallback=None,
            priority=self._next_priority,
        )

    @property
    def _next_priority(self) -> Priority:
        return max(self.priority, Priority.NEEDED)

    @property
    def to_run(self) -> Entry | None:
        """The artifact of a trial or a timing. These take seconds, and compile nothing."""
        return self.to_try or self.to_time

    @property
    def artifacts(self) -> list[Entry]:
        """All that the worker needs for it."""
        return self.rehearsal.entries if self.rehearsal else [self.to_run] if self.to_run else []

    @property
    def has_ended(self) -> bool:
        return self.state in (State.DONE, State.FAILED, State.CANCELLED)

    @property
    def latest(self) -> "BuildRequest":
        """This request, or the one that carries on its work of making the block usable."""
        return self.sequel.latest if self.sequel and not self.sequel.to_time else self

    @property
    def is_waited(self) -> bool:
        return self.priority is Priority.WAITED

    @property
    def is_for_gpu(self) -> bool:
        return self.call["device"] != "cpu"

    @property
    def uses_device_memory(self) -> bool:
        """In its next job."""
        return self.is_for_gpu and not any(attempt.is_without_card for attempt in self.attempts[:1])

    @property
    def trial_plan(self) -> TrialPlan | None:
        return self.to_run.meta.get("trial") if self.to_run else None

    @property
    def device_bytes(self) -> int:
        if self.rehearsal is not None:
            return _CONTEXT_BYTES + self.rehearsal.device_bytes
        if (plan := self.trial_plan) is None:
            # A guess: the worker's context, the weights and a few times the activations.
            return GB + 2 * _size(self.call["weights"]) + 24 * _size(self.call["inputs"])
        if self.to_try is not None:
            return _CONTEXT_BYTES + plan["trial_bytes"]
        return _CONTEXT_BYTES + int(plan["timing_bytes"] * max(1, _size(self.call["inputs"]) / plan["input_bytes"]))

    @property
    def least_ram_bytes(self) -> int:
        """Under a lower cap its next job would most likely be ended."""
        if any(attempt.is_without_card for attempt in self.attempts[:1]):
            return WORKER_RAM_BYTES
        if self.is_for_gpu:
            return WORKER_RAM_BYTES + _CUDA_RAM_BYTES
        return WORKER_RAM_BYTES + _size(self.call["weights"]) + 4 * _size(self.call["inputs"])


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
    """Or tried, or timed."""
    falls_back: bool = False
    """Whether the same attempt is now made on the card, so that this failure is not the request's."""
