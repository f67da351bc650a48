"""The small process between the server and a command on Linux and macOS.

It outlives a killed server just long enough to kill the command's tree, which a parent-death signal cannot do: that
follows the spawning thread and misses grandchildren. On Linux it also adopts the tree's orphans, so none can hide.

It runs as a script, so it imports nothing from Kiln. It reads one pickled request from stdin, answers in JSON lines on
stdout, and ends the tree when stdin closes or carries anything more. Its stderr is the log.
"""

import ctypes
import json
import os
import pickle
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

assert sys.platform != "win32"

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# At 19 a build would get about 1% of a core beside a running sampler, and never finish.
_LOW_PRIORITY_NICENESS = 10
_PARENT_CHECK_S = 0.25
_SWEEP_TIMEOUT_S = 30.0


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def marked_processes(session: int | None, marker: str) -> list[psutil.Process]:
    """Find a tree without its ancestry: by its session, or by a variable that its members inherit."""
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            process = psutil.Process(pid)
            if pid and (os.getsid(pid) == session or marker in process.environ()):
                found.append(process)
    return found


def kill_all(find: Callable[[], list[psutil.Process]], timeout_s: float) -> None:
    """Kill until two searches in a row find nothing alive, since a process can fork while it is searched for."""
    deadline = time.monotonic() + timeout_s
    empty_searches = 0
    while empty_searches < 2 and time.monotonic() < deadline:
        empty_searches += 1
        for process in find():
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    empty_searches = 0
                process.kill()
        if not empty_searches:
            time.sleep(0.005)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *(ctypes.c_ulong(argument) for argument in (value, 0, 0, 0)))


def _prepare_command(keeper_pid: int, low_priority: bool) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != keeper_pid:  # It was killed before the signal was set.
        os._exit(1)
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    if low_priority:
        with suppress(OSError):
            os.nice(_LOW_PRIORITY_NICENESS)
        # Where Linux schedules by session, niceness only counts within one, and the command has its own.
        with suppress(OSError), open("/proc/self/autogroup", "w") as group:
            group.write(str(_LOW_PRIORITY_NICENESS))


def _report(**message: object) -> None:
    with suppress(OSError):
        os.write(1, json.dumps(message).encode() + b"\n")


def _reap(command_pid: int) -> bool:
    """Collect the children that have ended, and say whether the command was among them."""
    command_ended = False
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == command_pid:
                times = os.times()
                _report(code=os.waitstatus_to_exitcode(ended[1]), cpu_s=times.children_user + times.children_system)
                command_ended = True
    return command_ended


def _listen_for_signals() -> int:
    """A descriptor from which the numbers of arriving signals can be read."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    # The mask of the server's thread is inherited, and would reach the command.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    return reader


def _wait(command_pid: int, server_pid: int, signals: int) -> None:
    # A fork of the server can hold stdin open after the server's death, hence the check of the parent.
    while not _reap(command_pid) and os.getppid() == server_pid:
        ready = select.select([0, signals], [], [], _PARENT_CHECK_S)[0]
        if 0 in ready or (signals in ready and set(os.read(signals, 4096)) != {signal.SIGCHLD}):
            return


def _sweep(command_pid: int, marker: str) -> None:
    with suppress(OSError):
        os.killpg(command_pid, signal.SIGKILL)

    def find() -> list[psutil.Process]:
        return descendants(os.getpid()) + ([] if sys.platform == "linux" else marked_processes(command_pid, marker))

    # A search can miss a process that forks and exits. Only having no child left proves that the tree is gone.
    deadline = time.monotonic() + _SWEEP_TIMEOUT_S
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            kill_all(find, deadline - time.monotonic())
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _keep(request: dict[str, Any]) -> None:
    signals = _listen_for_signals()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        command = subprocess.Popen(
            request["command"],
            env=request["env"],
            cwd=request["cwd"],
            stdin=subprocess.DEVNULL,
            stdout=2,
            start_new_session=True,
            preexec_fn=partial(_prepare_command, os.getpid(), request["low_priority"]),
        )
    except OSError as error:
        _report(errno=error.errno, message=error.strerror, path=error.filename and os.fsdecode(error.filename))
        return
    except (ValueError, subprocess.SubprocessError) as error:
        _report(errno=None, message=str(error), path=None)
        return
    try:
        _report(pid=command.pid)
        _wait(command.pid, request["server_pid"], signals)
    finally:
        _sweep(command.pid, request["marker"])


if __name__ == "__main__":
    with suppress(EOFError):
        _keep(pickle.load(sys.stdin.buffer))
