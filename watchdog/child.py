"""A supervised command. This is the only way in which Kiln starts a process."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .log import Log
from .meter import Meter
from .outcome import Limits, Outcome, OutcomeKind, Usage, format_seconds
from .stacks import STACKS_VARIABLE, StackFiles
from .tree import Launch, ProcessTree
from .verdict import explain_exit, explain_failed_start

if sys.platform == "win32":
    from .windows import WindowsTree as NativeTree
elif sys.platform == "linux":
    from .linux import LinuxTree as NativeTree
else:
    from .macos import MacTree as NativeTree

_POLL_INTERVAL_S = 0.05
_NO_USAGE = Usage(0.0, 0, 0.0, 0.0, "")


def _never() -> bool:
    return False


class Child:
    """Starts `command` with a null stdin and its output in `log_path`, which is overwritten.

    `env` replaces the environment. A command that cannot be started raises nothing: its `pid` is None, and `watch`
    says why. One thread watches at a time, but any may call the other methods.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        log_path: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        low_priority: bool = False,
    ) -> None:
        if not command:
            raise ValueError("The command is empty.")
        self.pid: int | None = None
        self._lock = threading.RLock()
        self._log = Log(log_path.absolute())
        self._stacks = StackFiles(self._log.path)
        self._tree: ProcessTree | None = None
        self._killed = False
        self._final: Outcome | None = None
        self._written_by_last_watch: int | None = None
        environment = {**(os.environ if env is None else env), STACKS_VARIABLE: str(self._stacks.stem)}
        try:
            self._log.create()
            self._stacks.remove()
            self._tree = NativeTree(Launch(list(command), environment, cwd, self._log.path, low_priority))
        except (OSError, ValueError) as error:
            self._final = Outcome(*explain_failed_start(command[0], error), None, _NO_USAGE, "")
        else:
            self.pid = self._tree.pid
            self._oom_kills = self._tree.oom_kills()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        with self._lock:
            return self._tree is not None and not self._killed and self._tree.poll() is None

    def watch(
        self,
        limits: Limits,
        *,
        until: Callable[[], bool] | None = None,
        cancelled: Callable[[], bool] | None = None,
        on_usage: Callable[[Usage], object] | None = None,
    ) -> Outcome:
        """Block until `until()` holds, the command ends, a limit is broken or `cancelled()` holds.

        Only in the first case does the tree live on, to be watched again with fresh clocks. An exception from a
        callback kills it too. Once the tree is dead, every further watch repeats the outcome.
        """
        try:
            with self._lock:
                if self._tree is None or self._killed:
                    return self._final or Outcome("cancelled", "The process was stopped.", None, _NO_USAGE, "")
                tree = self._tree
                # A job is handed over before its watch begins, so its output starts where the last watch ended.
                self._log.begin_section(self._written_by_last_watch or 0)
                meter = Meter(
                    tree, self._log, limits, cpu_before_s=0.0 if self._written_by_last_watch is None else None
                )
            return self._supervise(tree, meter, until or _never, cancelled or _never, on_usage)
        except BaseException:
            self._kill()
            raise

    def kill_descendants(self) -> None:
        """End everything but the command's own process, orphans and new sessions included."""
        with self._lock:
            if self._tree is not None and not self._killed:
                self._tree.kill_descendants()

    def log_text(self) -> str:
        """The head and tail of the output that belongs to the latest watch."""
        with self._lock:
            return self._log.text()

    def close(self) -> None:
        """Kill the tree and release everything but the log file."""
        with self._lock:
            self._kill()
            tree, self._tree = self._tree, None
            if tree is not None:
                tree.close()
                self._stacks.remove()

    def _supervise(
        self,
        tree: ProcessTree,
        meter: Meter,
        until: Callable[[], bool],
        cancelled: Callable[[], bool],
        on_usage: Callable[[Usage], object] | None,
    ) -> Outcome:
        # The callbacks run outside the lock: they may take locks that a thread holds while it calls `close`.
        while True:
            with self._lock:
                if self._killed:
                    break
                # Polled before `until`, so that a result written just before the end is not missed.
                code = tree.poll()
                sampled = meter.tick()
                if self._log.is_oversized():
                    with tree.suspended():
                        self._log.trim()
            if cancelled():
                break
            if until():
                return self._finish_job(tree, meter)
            if code is not None:
                return self._finish_exited(tree, meter, code)
            if broken := meter.broken_limit():
                with self._lock:
                    members = [] if self._killed else tree.members()
                return self._end(*broken, meter.usage, stacks=self._stacks.take(members, cancelled))
            if sampled and on_usage is not None:
                on_usage(meter.usage)
            time.sleep(_POLL_INTERVAL_S)
        usage = meter.usage
        return self._end("cancelled", f"The process was cancelled after {format_seconds(usage.elapsed_s)}.", usage)

    def _finish_job(self, tree: ProcessTree, meter: Meter) -> Outcome:
        with self._lock:
            if not self._killed:
                meter.sample()
            self._written_by_last_watch = self._log.written_bytes()
            self._oom_kills = tree.oom_kills()
        return Outcome(
            "done", f"The job finished after {format_seconds(meter.usage.elapsed_s)}.", None, meter.usage, ""
        )

    def _finish_exited(self, tree: ProcessTree, meter: Meter, code: int) -> Outcome:
        with self._lock:
            if not self._killed:
                meter.sample()
            self._kill()
            kind, detail = explain_exit(code, self._log, meter.usage, oom_killer_ran=tree.oom_kills() > self._oom_kills)
            return self._end(kind, detail, meter.usage, code=code, stacks=self._stacks.fatal() if code else "")

    def _end(
        self, kind: OutcomeKind, detail: str, usage: Usage, *, code: int | None = None, stacks: str = ""
    ) -> Outcome:
        self._kill()
        self._final = Outcome(kind, detail, code, usage, stacks)
        return self._final

    def _kill(self) -> None:
        with self._lock:
            if self._tree is not None and not self._killed:
                self._tree.kill()
                self._killed = True
                if self._log.is_oversized():
                    self._log.trim()
