"""Measures a process tree during one watch, and says which limit it has broken."""

import time
from contextlib import suppress

import psutil

from .log import Log
from .outcome import Limits, OutcomeKind, Usage, format_bytes, format_seconds
from .tree import PROCESS_ERRORS, ProcessTree

_MIN_SAMPLE_INTERVAL_S = 0.2
_MAX_SAMPLE_INTERVAL_S = 1.0
_SAMPLING_CORE_SHARE = 0.02
# Timers and idle thread pools use a little CPU in a tree that is stuck for good.
_IDLE_CORE_SHARE = 0.01
_IDLE_CPU_S = 0.02
# A longer gap between two ticks means that this process was frozen, and probably the tree with it.
_LONGEST_TICK_S = 1.0
# Windows cannot tell a starved process from one that hangs on a busy machine.
_MOST_STARVED_DEADLINES = 20


class Meter:
    def __init__(self, tree: ProcessTree, log: Log, limits: Limits, *, cpu_before_s: float | None) -> None:
        """`cpu_before_s` is the CPU time that belongs to earlier work. None means all that is used by now."""
        self._tree, self._log, self._limits = tree, log, limits
        self._own_cpu_s: dict[psutil.Process, float] = {}
        self._busiest = ""
        if cpu_before_s is None:
            members = tree.members()
            cpu_before_s = tree.cpu_seconds(members)
            self._compare_cpu_times(members)
            self._busiest = ""
        self._cpu_before_s = cpu_before_s
        self._last_tick = self._next_sample = time.monotonic()
        self._written_bytes = log.written_bytes()
        self._elapsed_s = self._silent_s = self._idle_s = 0.0
        self._starved_s = self._sampled_at_s = 0.0
        self._cpu_s = self._sampled_cpu_s = self._cpu_when_active_s = 0.0
        self._memory_bytes = self._peak_memory_bytes = 0

    @property
    def usage(self) -> Usage:
        return Usage(
            self._elapsed_s,
            self._memory_bytes,
            self._cpu_s,
            self._silent_s,
            self._busiest,
            self._peak_memory_bytes,
            self._starved_s,
        )

    def tick(self) -> bool:
        """Advance the clocks, and take a sample if one is due. Returns whether it did."""
        now = time.monotonic()
        passed, self._last_tick = now - self._last_tick, now
        self._elapsed_s += passed
        self._silent_s += passed
        self._idle_s += min(passed, _LONGEST_TICK_S)
        written = self._log.written_bytes()
        if written != self._written_bytes:
            self._written_bytes, self._silent_s = written, 0.0
            self._note_activity()
        if now < self._next_sample and self._idle_s < self._limits.stall_s:
            return False
        self.sample()
        return True

    def sample(self) -> None:
        started = time.thread_time()
        members, cpu_before_s = self._tree.members(), self._cpu_s
        self._sampled_cpu_s += self._compare_cpu_times(members)
        # The samples miss short-lived processes, and some systems' totals forget ended ones.
        self._cpu_s = max(self._cpu_s, self._sampled_cpu_s, self._tree.cpu_seconds(members) - self._cpu_before_s)
        unused_s, self._sampled_at_s = (
            self._elapsed_s - self._sampled_at_s - (self._cpu_s - cpu_before_s),
            self._elapsed_s,
        )
        if unused_s > _IDLE_CPU_S and self._tree.wants_cpu(members):
            self._starved_s += unused_s
        self._memory_bytes = self._tree.memory_bytes(members, self._limits.memory_bytes) or self._memory_bytes
        self._peak_memory_bytes = max(self._peak_memory_bytes, self._memory_bytes)
        working = self._cpu_s - self._cpu_when_active_s > max(_IDLE_CPU_S, _IDLE_CORE_SHARE * self._idle_s)
        if working or (self._idle_s >= self._limits.stall_s and self._is_starved(members)):
            self._note_activity()
        interval = (time.thread_time() - started) / _SAMPLING_CORE_SHARE
        self._next_sample = time.monotonic() + min(max(interval, _MIN_SAMPLE_INTERVAL_S), _MAX_SAMPLE_INTERVAL_S)

    def broken_limit(self) -> tuple[OutcomeKind, str] | None:
        limits = self._limits
        if self._memory_bytes > limits.memory_bytes:
            used, cap = format_bytes(self._memory_bytes), format_bytes(limits.memory_bytes)
            return "memory", f"The process used {used} of memory, over its cap of {cap}."
        if self._idle_s >= limits.stall_s:
            return "stalled", f"The process used no CPU and wrote no output for {format_seconds(limits.stall_s)}."
        if self._elapsed_s - min(self._starved_s, _MOST_STARVED_DEADLINES * limits.deadline_s) >= limits.deadline_s:
            busiest = f" (lately in {self._busiest})" if self._busiest else ""
            return "timeout", (
                f"The process passed its deadline of {format_seconds(limits.deadline_s)}, having used "
                f"{format_seconds(self._cpu_s)} of CPU{busiest} and written no output for the last "
                f"{format_seconds(self._silent_s)}."
            )
        return None

    def _note_activity(self) -> None:
        self._idle_s, self._cpu_when_active_s = 0.0, self._cpu_s

    def _is_starved(self, members: list[psutil.Process]) -> bool:
        """A timer's thread is ready to run for an instant, a starved one all the time."""
        for _ in range(3):
            if not self._tree.wants_cpu(members):
                return False
            time.sleep(0.013)
        return True

    def _compare_cpu_times(self, members: list[psutil.Process]) -> float:
        """Find the busiest member, and return the CPU time that all have used since the last comparison."""
        before, self._own_cpu_s = self._own_cpu_s, {}
        total = largest = 0.0
        self._busiest = ""
        for process in members:
            with suppress(*PROCESS_ERRORS):
                times = process.cpu_times()
                self._own_cpu_s[process] = times.user + times.system
                gain = self._own_cpu_s[process] - before.get(process, 0.0)
                total += gain
                if gain > largest:
                    largest, self._busiest = gain, process.name()
        return total
