"""The scheduler, over parts that are a few lines of Python."""

import sys
import time

import psutil

from card_check import schedule
from card_check.schedule import FAILED, PASSED, UNFINISHED, Part, Room, Scheduler
from locations import PACK_ROOT

PRELUDE = f"""
import pathlib, subprocess, sys, time
sys.path.insert(0, {str(PACK_ROOT / "benchmarks")!r})
from card_check.turns import turn
own = pathlib.Path(sys.argv[1])
beats = own.parent / "beats"
def wait_for(path):
    while not path.exists(): time.sleep(0.01)
"""
# A grandchild of the scheduler, as a server is. The file's first line is its process id.
BEATING = """
child = "import os, sys, time\\nf = open(sys.argv[1], 'a', 1)\\nwhile True: print(os.getpid(), file=f); time.sleep(.01)"
subprocess.Popen([sys.executable, "-c", child, beats])
wait_for(beats)
"""


def run(folder, *programs, vram_gb=1, seconds=60):
    parts = [
        Part(str(index), "", [sys.executable, "-c", PRELUDE + code, str(folder / str(index))], Room(1, 1, vram_gb))
        for index, code in enumerate(programs)
    ]
    Scheduler(Room(8, 8, 8), folder, time.monotonic() + seconds, lambda *_: None).run(parts)
    return parts


def assert_beating_ended(folder):
    pid, deadline = int((folder / "beats").read_text().split()[0]), time.monotonic() + 5
    try:
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        pass


def test_all_else_stands_still_during_a_turn_and_goes_on_after_it(tmp_path):
    timed = """
wait_for(beats)
with turn(own):
    time.sleep(0.2)
    size = beats.stat().st_size
    time.sleep(0.3)
    assert beats.stat().st_size == size
while beats.stat().st_size == size: time.sleep(0.01)
(own.parent / "done").touch()
"""
    parts = run(tmp_path, BEATING + "wait_for(own.parent / 'done')", timed, seconds=20)
    assert [part.outcome for part in parts] == [PASSED, PASSED]
    assert_beating_ended(tmp_path)


def test_the_deadline_ends_every_process_and_parts_without_room_never_start(tmp_path):
    started = time.monotonic()
    parts = run(tmp_path, BEATING + "time.sleep(600)", "pass", vram_gb=9, seconds=4)
    assert time.monotonic() - started < 10
    assert [part.outcome for part in parts] == [UNFINISHED, UNFINISHED]
    assert [part.detail == "not started" for part in parts] == [False, True]
    assert_beating_ended(tmp_path)


def test_a_crash_or_a_hang_in_a_turn_costs_only_that_part(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "LONGEST_TURN_S", 2)
    crash = "import os\nwith turn(own): print('the card fell off', flush=True); os._exit(7)"
    parts = run(tmp_path, crash, "with turn(own): time.sleep(600)", "with turn(own): pass")
    assert [part.outcome for part in parts] == [FAILED, UNFINISHED, PASSED]
    assert parts[0].detail == "exit code 7: the card fell off"
