"""The kinds of request, each with the memory that it needs and with what follows it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import torch

from ...backends import Recipe
from ...contract import digest
from ...contract.messages import BuildTask, Request, TrialPlan
from ...contract.tape import Tape
from ...store import Entry, Key
from ..artifacts.cache import GB
from .request import JobRequest, Priority

WITHOUT_CARD = "without the card"
"""In place of a recipe's name in the history, for what went wrong with a described card and may go well on the card."""
_CONTEXT_BYTES = GB // 2
"""A guess at what a process takes on a card before its first tensor, with cuBLAS and cuDNN."""
WORKER_RAM_BYTES = 3 * GB // 2
"""For torch, ComfyUI and a compiler. A worker on fake tensors holds 0.9 GB after a build."""
_CUDA_RAM_BYTES = GB
"""A guess at what CUDA's libraries add to that."""

_Run = TypeVar("_Run", bound="RunRequest")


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
class BuildRequest(JobRequest):
    """It walks down a ladder of recipes until one attempt succeeds."""

    compiles: ClassVar[bool] = True

    attempts: list[Attempt]
    """Those still to make, in turn."""
    is_served_by: Callable[[Entry], bool] = lambda _: False
    """Whether an entry that has appeared in the store meanwhile makes the build needless."""
    other_keys: Sequence[Key] = ()
    """Under which such an entry may appear too."""
    is_optional: bool = False
    """Whether it is a draft, or for a call that has not been seen. That the block refuses it is then no failure."""
    why: str = ""
    """What changed since an earlier build of this region."""
    guesses: Sequence["BuildRequest"] = ()
    """Builds for calls that may follow. Those that its artifact does not serve are asked for when it is done."""
    fallback: "BuildRequest | None" = None
    """The next backend's build, which is asked for if every attempt of this one fails."""

    @property
    def method(self) -> str:
        return self.attempts[0].recipe.name if self.attempts else ""

    @property
    def is_without_card(self) -> bool:
        """In its next job."""
        return any(attempt.is_without_card for attempt in self.attempts[:1])

    @property
    def uses_device_memory(self) -> bool:
        return self.is_for_gpu and not self.is_without_card

    @property
    def device_bytes(self) -> int:
        return _guess_at_device_bytes(self.call)

    @property
    def least_ram_bytes(self) -> int:
        return WORKER_RAM_BYTES if self.is_without_card else _ram_with_tensors(self)

    @property
    def has_another_try(self) -> bool:
        return bool(self.attempts)

    def after(self, entry: Entry) -> JobRequest | None:
        if self.is_without_card:
            return None if self.attempts[0].task["target"] else TrialRequest.following(self, entry)
        return TimingRequest.following(self, entry) if self.wants_timing else None


@dataclass(eq=False)
class RunRequest(JobRequest):
    """The worker runs an artifact that is built already. A failure ends the request."""

    entry: Entry

    @classmethod
    def following(cls: type[_Run], earlier: JobRequest, entry: Entry) -> _Run:
        """For the same call and model as `earlier`. It is named after the artifact, so that all who ask share it."""
        return cls(
            f"{cls.__name__} {entry.id}",
            earlier.call,
            earlier.backend,
            earlier.setup,
            earlier.circumstances,
            entry,
            wants_timing=earlier.wants_timing,
            address=earlier.address,
            priority=max(earlier.priority, Priority.NEEDED),
            work=earlier.work,
        )

    @property
    def artifacts(self) -> list[Entry]:
        return [self.entry]

    @property
    def name_in_history(self) -> str:
        """Stands in a recipe's place where its failure is remembered."""
        return self.method

    @property
    def trial_plan(self) -> TrialPlan | None:
        """Only what was built without the card has one."""
        return self.entry.meta.get("trial")

    @property
    def may_unload_models(self) -> bool:
        return self.trial_plan is None

    @property
    def least_ram_bytes(self) -> int:
        return _ram_with_tensors(self)


class TrialRequest(RunRequest):
    """The first run on the card of what was built without it."""

    @property
    def method(self) -> str:
        return "trial"

    @property
    def name_in_history(self) -> str:
        return WITHOUT_CARD

    @property
    def device_bytes(self) -> int:
        plan = self.trial_plan
        return _CONTEXT_BYTES + plan["trial_bytes"] if plan else _guess_at_device_bytes(self.call)

    def after(self, entry: Entry) -> JobRequest | None:
        return TimingRequest.following(self, entry) if self.wants_timing else None


class TimingRequest(RunRequest):
    """An artifact against its block in eager."""

    @property
    def method(self) -> str:
        return "timing"

    @property
    def needs_idle(self) -> bool:
        return True

    @property
    def device_bytes(self) -> int:
        if (plan := self.trial_plan) is None:
            return _guess_at_device_bytes(self.call)
        return _CONTEXT_BYTES + int(plan["timing_bytes"] * max(1, _size(self.call["inputs"]) / plan["input_bytes"]))


@dataclass(eq=False)
class RehearsalRequest(TrialRequest):
    """The trial of recording a CUDA graph. Its `entry` is the first of the tape's artifacts."""

    rehearsal: Rehearsal

    @property
    def method(self) -> str:
        return "rehearsal"

    @property
    def name_in_history(self) -> str:
        """What one allocator survives, another may not."""
        return f"{self.name} under {self.setup.get('allocator')}"

    @property
    def artifacts(self) -> list[Entry]:
        return self.rehearsal.entries

    @property
    def may_unload_models(self) -> bool:
        return False

    @property
    def device_bytes(self) -> int:
        return _CONTEXT_BYTES + self.rehearsal.device_bytes


def _guess_at_device_bytes(call: Request) -> int:
    """The worker's context, the weights and a few times the activations."""
    return GB + 2 * _size(call["weights"]) + 24 * _size(call["inputs"])


def _ram_with_tensors(request: JobRequest) -> int:
    if request.is_for_gpu:
        return WORKER_RAM_BYTES + _CUDA_RAM_BYTES
    return WORKER_RAM_BYTES + _size(request.call["weights"]) + 4 * _size(request.call["inputs"])


def _size(layouts: list[tuple[list[int], str]]) -> int:
    return sum(math.prod(shape) * int(getattr(torch, dtype).itemsize) for shape, dtype in layouts)
