"""Python stacks of a child, through a file of their own so that no other output interleaves with them."""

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

from .decoding import decode_output

STACKS_VARIABLE = "KILN_STACKS_FILE"
# SIGURG is ignored by default, so it is safe to send, and LLVM takes SIGUSR1 and SIGUSR2 for itself.
_DUMP_SIGNAL: int | None = getattr(signal, "SIGURG", None)
_REQUEST_SUFFIX = "-now"
_ENROLMENT = re.compile(r"^enrolled (\d+)\n", re.MULTILINE)
_FATAL_HEADING = re.compile(r"^(?:Fatal Python error|Windows fatal exception)", re.MULTILINE)
_MAX_BYTES = 128 * 1024
_GIL_HELD_S = 2.0
_ANSWER_TIMEOUT_S = 1.5 if _DUMP_SIGNAL else _GIL_HELD_S + 1
_QUIET_S = 0.1


def enable_stack_dumps() -> None:
    """Call first thing in a Python child. Does nothing in a process that no watchdog started."""
    path = os.environ.get(STACKS_VARIABLE)
    if not path:
        return
    with suppress(OSError):  # On a full disk the job goes on without stacks.
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        faulthandler.enable(descriptor, all_threads=True)
        if sys.platform != "win32" and _DUMP_SIGNAL is not None:
            faulthandler.register(_DUMP_SIGNAL, descriptor, all_threads=True)
        else:
            request = path + _REQUEST_SUFFIX
            threading.Thread(target=_answer_requests, args=(request, descriptor), daemon=True).start()
        os.write(descriptor, f"enrolled {os.getpid()}\n".encode())


def _answer_requests(request: str, descriptor: int) -> None:
    """Without signals, poll for a request. If C code keeps the GIL from this thread, the timer fires instead."""
    while True:
        faulthandler.dump_traceback_later(_GIL_HELD_S, repeat=True, file=descriptor)
        time.sleep(0.5)
        with suppress(OSError):
            os.unlink(request)
            faulthandler.dump_traceback(descriptor, all_threads=True)


class StackFile:
    """The watchdog's end of `enable_stack_dumps`."""

    def __init__(self, log_path: Path) -> None:
        self.path = log_path.with_name(log_path.name + ".stacks")
        self._request = Path(f"{self.path}{_REQUEST_SUFFIX}")

    def take(self, processes: Iterable[psutil.Process], give_up: Callable[[], bool]) -> str:
        """Ask the enrolled processes for their stacks, one at a time so that the answers stay apart."""
        enrolled = {int(pid) for pid in _ENROLMENT.findall(self._read(0))}
        deadline = time.monotonic() + _ANSWER_TIMEOUT_S
        dumps = []
        for process in processes:
            if process.pid not in enrolled or time.monotonic() > deadline or give_up():
                continue
            with suppress(OSError, psutil.Error):
                start = self.path.stat().st_size
                if _DUMP_SIGNAL is None:
                    self._request.touch()
                else:
                    process.send_signal(_DUMP_SIGNAL)
                    process.resume()  # A stopped process handles no signal.
                if dump := self._await_answer(start, deadline, give_up):
                    dumps.append(f"Process {process.pid}:\n{dump}")
        return "\n\n".join(dumps)

    def fatal(self) -> str:
        """The stacks that a process wrote as it crashed, if any did."""
        with suppress(OSError):
            text = _ENROLMENT.sub("", self._read(max(0, self.path.stat().st_size - _MAX_BYTES)))
            if headings := list(_FATAL_HEADING.finditer(text)):
                return text[headings[-1].start() :].strip()
        return ""

    def remove(self) -> None:
        for path in (self.path, self._request):
            with suppress(OSError):
                path.unlink()

    def _await_answer(self, start: int, deadline: float, give_up: Callable[[], bool]) -> str:
        answer = ""
        while time.monotonic() < deadline and not give_up():
            time.sleep(_QUIET_S)
            previous, answer = answer, self._read(start)
            if answer and answer == previous:
                break
        return _ENROLMENT.sub("", answer).strip()

    def _read(self, start: int) -> str:
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                return decode_output(file.read(_MAX_BYTES))
        except OSError:
            return ""
