"""What Linux and macOS share: a tree that is held by a keeper process."""

import json
import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from . import keeper
from .tree import CLOSE_WAIT_S, KILL_WAIT_S, Launch, ProcessTree

assert sys.platform != "win32"

# Starts in a few hundredths of a second: no site packages but psutil's folder, and not the working directory.
_BOOTSTRAP = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[2]]; "
    "import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"
)


class PosixTree(ProcessTree):
    def __init__(self, launch: Launch) -> None:
        self._marker = f"KILN_TREE_{os.urandom(8).hex()}"
        self._code: int | None = None
        self._final_cpu_s = 0.0
        request = pickle.dumps(self._request(launch))
        with launch.log_path.open("ab") as log:
            self._keeper = subprocess.Popen(
                [sys.executable, "-S", "-c", _BOOTSTRAP, keeper.__file__, str(Path(psutil.__file__).parents[1])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )
        assert self._keeper.stdin is not None and self._keeper.stdout is not None
        self._orders, self._reports = self._keeper.stdin, self._keeper.stdout
        try:
            self.pid = self._start(request)
        except BaseException:
            self.close()
            raise

    def _request(self, launch: Launch) -> dict[str, Any]:
        # Bytes, because the keeper's file system encoding need not be the server's.
        return {
            "command": [os.fsencode(word) for word in launch.command],
            "env": {os.fsencode(name): os.fsencode(value) for name, value in {**launch.env, self._marker: "1"}.items()},
            "cwd": launch.cwd and os.fsencode(launch.cwd),
            "low_priority": launch.low_priority,
            "marker": self._marker,
            "server_pid": os.getpid(),
        }

    def _start(self, request: bytes) -> int:
        with suppress(BrokenPipeError):
            while request:
                request = request[self._orders.write(request) :]
        answer = self._reports.readline()
        if not answer:
            raise OSError("its supervising process ended at once")
        report = json.loads(answer)
        if "pid" not in report:
            raise OSError(report["errno"], report["message"], report["path"])
        os.set_blocking(self._reports.fileno(), False)
        return int(report["pid"])

    def poll(self) -> int | None:
        if self._code is None:
            with suppress(BlockingIOError):
                if answer := os.read(self._reports.fileno(), 4096):
                    report = json.loads(answer)
                    self._code, self._final_cpu_s = report["code"], report["cpu_s"]
                else:  # The keeper is gone, and the command goes with it.
                    self._code = -signal.SIGKILL
        return self._code

    def members(self) -> list[psutil.Process]:
        return keeper.descendants(self._keeper.pid) if self._keeper.poll() is None else []

    def cpu_seconds(self, members: list[psutil.Process]) -> float:
        total = 0.0
        # Parents come before their children, so a child that is reaped meanwhile is not counted twice.
        with suppress(psutil.Error):
            if self._keeper.returncode is None:
                times = psutil.Process(self._keeper.pid).cpu_times()
                total += times.children_user + times.children_system
        for process in members:
            with suppress(psutil.Error):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        return max(total, self._final_cpu_s)

    def kill_descendants(self) -> None:
        keeper.kill_all(lambda: [process for process in self.members() if process.pid != self.pid], KILL_WAIT_S)

    def kill(self) -> None:
        self._dismiss_keeper(KILL_WAIT_S * 2 / 3)
        if self._keeper.returncode != 0:  # It was killed, or is slow: do its work here.
            keeper.kill_all(lambda: self.members() + keeper.marked_processes(self.pid, self._marker), KILL_WAIT_S / 3)

    def close(self) -> None:
        self._dismiss_keeper(CLOSE_WAIT_S)
        self._keeper.kill()
        self._keeper.wait()
        self._reports.close()
        if self._keeper.returncode != 0:  # It was killed, perhaps even before it could name the command's pid.
            keeper.kill_all(lambda: keeper.marked_processes(None, self._marker), CLOSE_WAIT_S)

    def _dismiss_keeper(self, timeout_s: float) -> None:
        if not self._orders.closed:
            with suppress(OSError):
                self._orders.write(b"\n")  # Closing alone goes unnoticed while a fork of this process has a copy.
            self._orders.close()
        self._keeper.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(timeout_s)
