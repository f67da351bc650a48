"""The faults. Each strikes one turn at its random moment, checks the explanation, and says how the turn ended."""

import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from comfyui_kiln.store import sweep_scratch
from soak.server import GENEROUS, obtain, open_store
from watchdog.processes import ENVIRONMENT, PATIENCE_S, TESTS, is_running, survivors, wait_until

NEARBY = ["here", "container"] if sys.platform == "linux" else ["here"]
# A little more than the calls that a claim and a publish make.
PUBLISH_STEPS = 120


@dataclass(frozen=True)
class Turn:
    folder: Path
    name: str
    moment_s: float
    random: random.Random

    def obtain(self, *allowed, **options):
        result = obtain(self.folder, self.name, **options)
        assert result in allowed
        return result

    def misbehave(self, step, kind, **tight):
        return self.obtain(kind, steps=[f"sleep={self.moment_s / 2}", step], limits=replace(GENEROUS, **tight))

    def meanwhile(self, strike, *allowed, **options):
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(self.obtain, *allowed, **options)
            time.sleep(self.moment_s)
            with suppress(psutil.NoSuchProcess):
                strike()
            return result.result()

    @contextmanager
    def rival(self, place, *arguments):
        command = [sys.executable, str(TESTS / "soak" / "rival.py"), place, str(self.folder), self.name, *arguments]
        with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout.readline() == "ready\n"
                yield process
            finally:
                process.kill()

    def signal_one(self, processes, number):
        if processes:
            self.random.choice(processes).send_signal(number)


def crash(turn):
    return turn.misbehave(turn.random.choice(["segfault", "abort"]), "crash")


def compiler_error(turn):
    return turn.misbehave("exit_with=1", "error")


def hang(turn):
    return turn.misbehave("spin", "timeout", deadline_s=turn.moment_s)


def stall(turn):
    return turn.misbehave("sleep", "stalled", stall_s=0.3)


def memory_hog(turn):
    steps = [f"sleep={turn.moment_s / 2}", "allocate=120", "sleep"]
    return turn.obtain("memory", steps=steps, limits=replace(GENEROUS, memory_bytes=100 * 2**20))


def log_flood(turn):
    return turn.misbehave("flood=10", "done")


def full_disk(turn):
    if not os.path.exists("/dev/full"):
        return turn.obtain("disk", steps=["say=No space left on device", "exit_with=1"])
    return turn.misbehave("fill_disk=/dev/full", "disk")


def missing_tool(turn):
    return turn.obtain("unavailable", program=["kiln-no-such-compiler"])


def cancel(turn):
    cancel_at = time.monotonic() + turn.moment_s
    result = turn.obtain("cancelled", steps=["ignore_signals", "spin"], cancel_at=cancel_at)
    assert time.monotonic() - cancel_at < 2
    return result


def signal_in_the_tree(turn):
    number = turn.random.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV, signal.SIGSTOP])
    allowed = "stalled" if number == signal.SIGSTOP else "crash"
    limits = replace(GENEROUS, stall_s=0.7) if number == signal.SIGSTOP else GENEROUS
    return turn.meanwhile(lambda: turn.signal_one(survivors(turn.folder), number), "done", allowed, limits=limits)


def killed_keeper(turn):
    others, number = psutil.Process().children(), turn.random.choice([signal.SIGKILL, signal.SIGTERM])

    def strike():
        turn.signal_one([child for child in psutil.Process().children() if child not in others], number)

    return turn.meanwhile(strike, "done", "crash", "unavailable")


def killed_server(turn):
    """This server then needs the claim that the dead one held."""
    place = turn.random.choice([*NEARBY, "host"])
    with turn.rival(place) as rival:
        time.sleep(turn.moment_s)
        tree = psutil.Process(rival.pid).children(recursive=True)
        rival.kill()
        result = turn.obtain("done", "hit")
    wait_until(lambda: not any(map(is_running, tree)) and not survivors(turn.folder))
    if place == "host":
        _let_days_pass(turn.folder)
    return result


def killed_writer(turn):
    with turn.rival(turn.random.choice(NEARBY), str(turn.random.randrange(PUBLISH_STEPS))) as rival:
        code = rival.wait(PATIENCE_S)
    assert code in (0, -signal.SIGKILL)
    return turn.obtain("done", "hit")


def race(turn):
    with turn.rival(turn.random.choice([*NEARBY, "host"])) as rival:
        time.sleep(turn.moment_s / 4)
        result = turn.obtain("done", "hit")
        assert {result, rival.communicate(timeout=PATIENCE_S)[0].strip()} == {"done", "hit"}
    return result


def damaged_file(turn):
    """Any file of the cache, a lock or a draft too, while a build runs."""

    def strike():
        with suppress(OSError, IndexError):
            path = turn.random.choice(sorted(path for path in (turn.folder / "cache").rglob("*") if path.is_file()))
            if turn.random.random() < 0.3 and path.suffix != ".owner":
                path.unlink()
                return
            with path.open("r+b") as file:
                file.seek(turn.random.randrange(path.stat().st_size + 1))
                file.write(turn.random.randbytes(4))
                if turn.random.random() < 0.5:
                    file.truncate()

    return turn.meanwhile(strike, "done", "refused")


def sweep(turn):
    """Another server starts, and must take nothing from a build that lives."""

    def strike():
        open_store(turn.folder).sweep()
        sweep_scratch(turn.folder / "scratch")

    return turn.meanwhile(strike, "done")


def _let_days_pass(folder):
    for marker in folder.rglob("*.owner"):
        os.utime(marker, (0, 0))


FAULTS = [
    crash,
    compiler_error,
    hang,
    stall,
    memory_hog,
    log_flood,
    full_disk,
    missing_tool,
    cancel,
    signal_in_the_tree,
    killed_keeper,
    killed_server,
    killed_writer,
    race,
    damaged_file,
    sweep,
]
