"""Python stacks of a child, through a file for each process so that no other output interleaves with them."""

import faulthandler
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from ..system import patient_files
from .decoding import decode_output
from .tree import PROCESS_ERRORS

STACKS_VARIABLE = "KILN_STACKS_FILE"
# SIGURG is ignored by default, so it is safe to send, and LLVM takes SIGUSR1 and SIGUSR2 for itself.
_DUMP_SIGNAL: int | None = getattr(signal, "SIGURG", None)
_REQUEST_SUFFIX = "-now"
_FATAL_HEADING = re.compile(r"^(?:Fatal Python error|Windows fatal exception)", re.MULTILINE)
_MAX_BYTES = 128 * 1024
_GIL_HELD_S = 2.0
_ANSWER_TIMEOUT_S = 1.5 if _DUMP_SIGNAL else _GIL_HELD_S + 1
_QUIET_S = 0.1


def enable_stack_dumps() -> None:
    """Call first thing in a Python child. Does nothing in a process that no watchdog started."""
    stem = os.environ.get(STACKS_VARIABLE)
    if not stem:
        return
    path = f"{stem}.{os.getpid()}"
    with suppress(OSError):  # On a full disk the job goes on without stacks.
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC, 0o666)
        faulthandler.enable(descriptor, all_threads=True)
        if sys.platform != "win32" and _DUMP_SIGNAL is not None:
            faulthandler.register(_DUMP_SIGNAL, descriptor, all_threads=True)
        else:
            request = path + _REQUEST_SUFFIX
            threading.Thread(target=_answer_requests, args=(request, descriptor), daemon=True).start()


def _answer_requests(request: str, descriptor: int) -> None:
    """Without signals, poll for a request. If C code keeps the GIL from this thread, the timer fires instead."""
    while True:
        faulthandler.dump_traceback_later(_GIL_HELD_S, repeat=True, file=descriptor)
        time.sleep(0.5)
        with suppress(OSError):
            os.unlink(request)
            faulthandler.dump_traceback(descriptor, all_threads=True)


class StackFiles:
    """The watchdog's end of `enable_stack_dumps`. A process is enrolled once it has made its file."""

    def __init__(self, log_path: Path) -> None:
        self.stem = log_path.with_name(log_path.name + ".stacks")

    def take(self, processes: Iterable[psutil.Process], give_up: Callable[[], bool]) -> str:
        """Ask the enrolled processes for their stacks."""
        asked = {}
        for process in processes:
            path = Path(f"{self.stem}.{process.pid}")
            with suppress(*PROCESS_ERRORS):
                asked[process.pid] = path, path.stat().st_size
                if _DUMP_SIGNAL is None:
                    Path(f"{path}{_REQUEST_SUFFIX}").touch()
                else:
                    process.send_signal(_DUMP_SIGNAL)
                process.resume()  # A stopped process cannot answer.
        deadline = time.monotonic() + _ANSWER_TIMEOUT_S
        answers: dict[int, str] = {}
        while asked and time.monotonic() < deadline and not give_up():
            time.sleep(_QUIET_S)
            previous, answers = answers, {pid: _read(path, start) for pid, (path, start) in asked.items()}
            if all(answers.values()) and answers == previous:
                break
        return "\n\n".join(f"Process {pid}:\n{answer}" for pid, answer in answers.items() if answer)

    def fatal(self) -> str:
        """The stacks that the last process to crash wrote as it did, if any has."""
        crashes = []
        for path in self._paths():
            with suppress(OSError):
                status = path.stat()
                text = _read(path, max(0, status.st_size - _MAX_BYTES))
                if headings := list(_FATAL_HEADING.finditer(text)):
                    crashes.append((status.st_mtime_ns, text[headings[-1].start() :]))
        return max(crashes)[1] if crashes else ""

    def remove(self) -> None:
        for path in self._paths():
            with suppress(OSError):
                patient_files.unlink(path)

    def _paths(self) -> list[Path]:
        try:
            return [path for path in self.stem.parent.iterdir() if path.name.startswith(f"{self.stem.name}.")]
        except OSError:
            return []


def _read(path: Path, start: int) -> str:
    try:
        with path.open("rb") as file:
            file.seek(start)
            return decode_output(file.read(_MAX_BYTES)).strip()
    except OSError:
        return ""
