"""What the watchdog needs from an operating system."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# Leaves room within the two seconds that Cancel may take.
KILL_WAIT_S = 1.2
CLOSE_WAIT_S = 10.0
# On Windows, psutil lets some errors about a process that is just ending through as they are.
PROCESS_ERRORS = (psutil.Error, OSError)


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: dict[str, str]
    cwd: Path | None
    log_path: Path
    low_priority: bool


class ProcessTree(ABC):
    """A command and all that it starts. Construction starts it or raises OSError. It dies with this process."""

    pid: int

    @abstractmethod
    def poll(self) -> int | None:
        """The command's exit code, once it has ended."""

    @abstractmethod
    def members(self) -> list[psutil.Process]:
        """The command and its descendants, orphans included."""

    @abstractmethod
    def cpu_seconds(self, members: list[psutil.Process]) -> float:
        """CPU time of the tree, with that of ended members as far as the system keeps it."""

    @abstractmethod
    def memory_bytes(self, members: list[psutil.Process], cap: int) -> int:
        """Memory of the tree. May be a cheap overestimate as long as it is within `cap`."""

    @abstractmethod
    def kill_descendants(self) -> None:
        """End all but the command's own process."""

    @abstractmethod
    def kill(self) -> None:
        """End every member, waiting at most `KILL_WAIT_S` for them to go."""

    @abstractmethod
    def close(self) -> None:
        """Release what is held. Called once, after `kill`."""

    def wants_cpu(self, members: list[psutil.Process]) -> bool:
        """Whether a member is ready to run, and so is starved rather than stalled."""
        return False

    def oom_kills(self) -> int:
        """A counter that rises when the system kills a process for memory."""
        return 0

    @contextmanager
    def suspended(self) -> Iterator[None]:
        stopped = []
        try:
            for process in self.members():
                with suppress(*PROCESS_ERRORS):
                    process.suspend()
                    stopped.append(process)
            yield
        finally:
            for process in stopped:
                with suppress(*PROCESS_ERRORS):
                    process.resume()
