"""Nothing that a command starts outlives its job."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from comfyui_kiln.store import abandoned_scratch, sweep_scratch
from support.supervised import run
from support.systems import not_under_wine
from watchdog.processes import ENVIRONMENT, TESTS, compiler, is_running, open_descriptors, survivors, wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix_only = pytest.mark.skipif(os.name != "posix", reason="Windows has no keeper")


def test_cancel_ends_a_tree_that_ignores_signals_within_two_seconds(started, limits, tmp_path):
    child = started("ignore_signals", "family", "mark=ready", "spin")
    assert len(survivors(tmp_path)) >= 4
    cancel_at = time.monotonic() + 0.1
    outcome = child.watch(limits(), cancelled=lambda: time.monotonic() > cancel_at)
    assert time.monotonic() - cancel_at < 2
    assert outcome.kind == "cancelled"
    assert survivors(tmp_path) == []


def test_success_leaves_nothing_although_helpers_hold_the_log_open(start, limits, tmp_path):
    assert start("family").watch(limits()).kind == "done"
    assert (tmp_path / "orphan").exists()
    assert survivors(tmp_path) == []


@linux_only
def test_an_orphan_without_session_or_environment_is_found(start, limits, tmp_path):
    assert start("daemon_without_environment=hidden", "await_mark=hidden").watch(limits()).kind == "done"
    assert survivors(tmp_path) == []


@linux_only
def test_a_process_that_keeps_changing_its_pid_is_caught(start, limits, tmp_path):
    assert start("helper=keep_forking", "await_mark=forking").watch(limits()).kind == "done"
    (tmp_path / "forking").unlink()
    time.sleep(0.2)
    assert not (tmp_path / "forking").exists()


def test_descendants_can_be_killed_between_jobs(started, tmp_path):
    child = started("family", "mark=ready", "sleep")
    child.kill_descendants()
    assert [process.pid for process in survivors(tmp_path)] == [child.pid]
    assert child.alive


def test_an_interrupt_in_a_callback_kills_the_tree(started, limits, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    child = started("mark=ready", "sleep")
    with pytest.raises(KeyboardInterrupt):
        child.watch(limits(), cancelled=interrupt)
    assert survivors(tmp_path) == []


def test_another_thread_can_close_a_watched_child(started, limits):
    child, watching = started("mark=ready", "sleep"), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(child.watch, limits(), on_usage=lambda _: watching.set())
        wait_until(watching.is_set)
        child.close()
        assert outcome.result().kind == "cancelled"


def test_a_child_outlives_the_thread_that_started_it(start, limits, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        child = pool.submit(start, "await_mark=go").result()
    (tmp_path / "go").touch()
    assert child.watch(limits()).exit_code == 0


@posix_only
def test_a_killed_keeper_leaves_nothing(started, limits, tmp_path):
    child = started("family", "mark=ready", "sleep")
    psutil.Process(child.pid).parent().kill()
    assert child.watch(limits()).kind == "crash"
    wait_until(lambda: not survivors(tmp_path))


@posix_only
def test_a_stopped_keeper_does_not_hold_up_cancel(started, limits, tmp_path):
    child = started("mark=ready", "sleep")
    psutil.Process(child.pid).parent().suspend()
    assert child.watch(limits(), cancelled=lambda: True).kind == "cancelled"
    assert survivors(tmp_path) == []


def test_a_killed_server_leaves_no_process_and_its_scratch_is_swept_later(tmp_path):
    scratch = tmp_path / "scratch"
    supervisor = [sys.executable, str(TESTS / "watchdog" / "supervisor.py"), str(scratch)]
    steps = compiler(tmp_path, "ignore_signals", "family", "mark=ready", "sleep")
    with subprocess.Popen(supervisor + steps, env=ENVIRONMENT) as server:
        try:
            wait_until((tmp_path / "ready").exists)
            tree = psutil.Process(server.pid).children(recursive=True)
            sweep_scratch(scratch)
            (folder,) = (path for path in scratch.iterdir() if path.is_dir())
        finally:
            server.kill()
    wait_until(lambda: not any(map(is_running, tree)) and not survivors(tmp_path))
    assert abandoned_scratch(scratch) == [folder]
    sweep_scratch(scratch)
    assert os.listdir(scratch) == []


def test_no_descriptor_or_zombie_is_left(tmp_path, limits):
    before = open_descriptors(), psutil.Process().children()
    kinds = [
        run(command, log_path=tmp_path / "log", limits=limits(), env=ENVIRONMENT, cancelled=cancelled).kind
        for command, cancelled in [
            (compiler(tmp_path), None),
            (compiler(tmp_path, "sleep"), lambda: True),
            (["kiln-no-such-compiler"], None),
        ]
    ]
    assert kinds == ["done", "cancelled", "unavailable"]
    assert open_descriptors() <= before[0]
    assert set(psutil.Process().children()) <= set(before[1])


@not_under_wine("shows no priority")
@pytest.mark.parametrize("low_priority", [False, True])
def test_priority_reaches_the_helpers(started, tmp_path, low_priority):
    own = psutil.Process().nice()
    started("helper=mark=ready,sleep", "sleep", low_priority=low_priority)
    lowered = psutil.BELOW_NORMAL_PRIORITY_CLASS if sys.platform == "win32" else min(own + 10, 19)
    assert {process.nice() for process in survivors(tmp_path)} == {lowered if low_priority else own}
    assert psutil.Process().nice() == own


@linux_only
def test_the_kernel_would_kill_the_child_before_the_server(started):
    child = started("mark=ready", "sleep")
    assert Path(f"/proc/{child.pid}/oom_score_adj").read_text() == "1000\n"
