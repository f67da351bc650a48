"""Starts the tests' programs, and looks for what they leave behind without the watchdog's help."""

import gc
import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

TESTS = Path(__file__).resolve().parents[1]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(TESTS)}
# Only a failing test waits this long, so it can be generous to a loaded machine.
PATIENCE_S = 60


def compiler(folder, *steps):
    return [sys.executable, str(TESTS / "watchdog" / "compiler.py"), str(folder), *steps]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def survivors(folder):
    """The living processes that have `folder` as an argument."""
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if str(folder) in process.cmdline() and is_running(process):
                found.append(process)
    return found


def open_descriptors():
    gc.collect()  # Otherwise the garbage of other tests would move the count.
    process, counts = psutil.Process(), []
    # A heartbeat that another test left running opens its file for a moment. A leak shows in every count.
    for _ in range(5):
        time.sleep(0.01)
        counts.append(process.num_handles() if sys.platform == "win32" else process.num_fds())
    return min(counts)


def with_mount(mount, folder, command):
    """`command` in a private mount namespace, after the shell line `mount`, in which $0 is `folder`."""
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mount} && exec "$@"', str(folder), *command]


def on_small_disk(folder, command):
    return with_mount('mount -t tmpfs -o size=1m tmpfs "$0"', folder, command)


@cache
def can_mount():
    with suppress(OSError):
        return subprocess.run(on_small_disk(TESTS, ["true"]), capture_output=True).returncode == 0
    return False
