"""What a watch is given and what it gives back."""

from dataclasses import dataclass
from typing import Literal

OutcomeKind = Literal["done", "cancelled", "timeout", "stalled", "memory", "crash", "error", "unavailable", "disk"]


@dataclass(frozen=True)
class Limits:
    """Bounds on one watch. `math.inf` switches a clock off, and waiting for a core does not count on any."""

    deadline_s: float
    memory_bytes: int
    stall_s: float


@dataclass(frozen=True)
class Usage:
    """What the whole process tree has used since the watch began."""

    elapsed_s: float
    memory_bytes: int
    cpu_s: float
    silent_s: float
    busiest: str
    peak_memory_bytes: int = 0
    starved_s: float = 0.0
    """Of `elapsed_s`, the time in which it was ready to run and got no core."""


@dataclass(frozen=True)
class Outcome:
    """How a watch ended. `exit_code` is None unless the command ended by itself."""

    kind: OutcomeKind
    detail: str
    exit_code: int | None
    usage: Usage
    stacks: str


def format_bytes(count: int) -> str:
    return f"{count / 2**30:.2f} GB" if count >= 2**30 else f"{count / 2**20:.0f} MB"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
