"""Runs parts side by side as far as the machine has room, gives them their turns, and keeps the deadline."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from locations import GENERATED, PACK_ROOT

from .turns import GRANTED, POLL_S, WANTED

PASSED, FAILED, SKIPPED, UNFINISHED = "passed", "FAILED", "skipped", "out of time"
LOG = "part.log"
LONGEST_TURN_S = 110.0
"""A part that hangs in its turn would hold up all the others, whose requests time out after two minutes."""


class Room(NamedTuple):
    cores: float
    ram_gb: float
    vram_gb: float


@dataclass
class Part:
    name: str
    """Also the name of its folder."""
    title: str
    command: list[str]
    needs: Room
    """A part that needs more than the machine has runs alone."""
    is_test: bool = False
    outcome: str = UNFINISHED
    detail: str = "not started"


def _environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return {
        # Threads that spin in one part would take the cores of the others.
        "OMP_NUM_THREADS": "2",
        **inherited,
        # The servers' bytecode. Without any, each part would spend most of a minute on importing torch.
        "PYTHONPYCACHEPREFIX": str(GENERATED / "bytecode"),
        "PYTHONIOENCODING": "utf-8",
    }


class _Running:
    def __init__(self, part: Part, folder: Path) -> None:
        self.part, self.folder = part, folder
        folder.mkdir()
        part.detail = "ended before it was done"
        with (folder / LOG).open("wb") as log:
            self.process = subprocess.Popen(
                part.command, cwd=PACK_ROOT, env=_environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._family = [psutil.Process(self.process.pid)]
        self._suspended: list[psutil.Process] = []

    def note_descendants(self) -> None:
        """Remembered, since a server can no longer be found through a part that has crashed."""
        self._family = [member for member in self._family if member.is_running()]
        for member in self._family[:1]:
            with contextlib.suppress(psutil.Error):
                self._family += [child for child in member.children(recursive=True) if child not in self._family]

    def suspend(self) -> None:
        # The second pass finds what was started during the first.
        for _ in range(2):
            self.note_descendants()
            for member in self._family:
                if member not in self._suspended:
                    with contextlib.suppress(psutil.Error):
                        member.suspend()
                        self._suspended.append(member)

    def resume(self) -> None:
        while self._suspended:
            with contextlib.suppress(psutil.Error):
                self._suspended.pop().resume()

    def kill(self) -> None:
        self.suspend()
        for member in self._family:
            with contextlib.suppress(psutil.Error):
                member.kill()

    def conclude(self) -> None:
        lines = (self.folder / LOG).read_text(encoding="utf-8", errors="replace").strip().splitlines() or [""]
        if self.process.returncode != 0:
            # pytest's summary of a failure comes before its count.
            reasons = [line for line in lines if line.startswith(("FAILED ", "ERROR "))] or lines
            self.part.outcome, self.part.detail = FAILED, f"exit code {self.process.returncode}: {reasons[-1]}"
        elif skips := [line for line in lines if line.startswith("SKIPPED ")]:
            self.part.outcome, self.part.detail = SKIPPED, skips[-1].rpartition(": ")[2]
        else:
            self.part.outcome, self.part.detail = PASSED, ""


class Scheduler:
    def __init__(self, room: Room, folder: Path, deadline: float, on_progress: Callable[[Part, str], None]) -> None:
        """`deadline` is by `time.monotonic`. `on_progress` hears of each start, each turn's end and each end."""
        self._room, self._folder, self._deadline, self._on_progress = room, folder, deadline, on_progress
        self._running: list[_Running] = []

    def run(self, parts: Sequence[Part]) -> None:
        """Starts them in their order, and leaves each one's outcome on it. No process outlives this call."""
        waiting = list(parts)
        try:
            while (waiting or self._running) and time.monotonic() < self._deadline:
                while waiting and self._has_room_for(waiting[0]):
                    part = waiting.pop(0)
                    self._running.append(_Running(part, self._folder / part.name))
                    self._on_progress(part, "started")
                time.sleep(5 * POLL_S)
                self._reap()
                if asking := next((each for each in self._running if (each.folder / WANTED).exists()), None):
                    self._give_turn(asking)
        finally:
            for running in self._running:
                running.kill()
            for running in self._running:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    running.process.wait(timeout=0.5)

    def _has_room_for(self, part: Part) -> bool:
        taken = map(sum, zip(part.needs, *(running.part.needs for running in self._running), strict=True))
        return not self._running or all(needed <= room for needed, room in zip(taken, self._room, strict=True))

    def _reap(self) -> None:
        for running in list(self._running):
            running.note_descendants()
            if running.process.poll() is not None:
                running.conclude()
                self._end(running)

    def _end(self, running: _Running) -> None:
        running.kill()
        running.process.wait()
        self._running.remove(running)
        self._on_progress(running.part, running.part.outcome)

    def _give_turn(self, asking: _Running) -> None:
        others = [running for running in self._running if running is not asking]
        for other in others:
            other.suspend()
        granted = (asking.folder / WANTED).replace(asking.folder / GRANTED)
        limit = time.monotonic() + LONGEST_TURN_S
        while granted.exists() and asking.process.poll() is None and time.monotonic() < min(limit, self._deadline):
            time.sleep(POLL_S)
        if time.monotonic() >= limit:
            asking.part.detail = f"one setting took over {LONGEST_TURN_S:.0f} s"
            self._end(asking)
        else:
            self._on_progress(asking.part, "had a turn")
        for other in others:
            other.resume()
