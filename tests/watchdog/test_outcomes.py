"""Each way in which a command can end is told from the others."""

import errno
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from comfyui_kiln.watchdog import Child, describe_exit, reports_full_disk
from comfyui_kiln.watchdog.log import Log
from comfyui_kiln.watchdog.outcome import Usage
from comfyui_kiln.watchdog.verdict import explain_exit, explain_failed_start
from support.supervised import read_log, run
from support.systems import needs_cpu_times, windows_only
from watchdog.processes import ENVIRONMENT, TESTS, can_mount, compiler, on_small_disk

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or fork")
MB = 2**20


def test_success(start, limits):
    child = start("say=built")
    outcome = child.watch(limits())
    assert (outcome.kind, outcome.exit_code, outcome.stacks) == ("done", 0, "")
    assert child.log_text() == "built\n"
    assert not child.alive
    assert child.watch(limits()) == outcome


def test_compiler_error(start, limits):
    child = start("say=error: no such op", "exit_with=2")
    outcome = child.watch(limits())
    assert (outcome.kind, outcome.exit_code) == ("error", 2)
    assert "exit code 2" in outcome.detail
    assert "no such op" in child.log_text()


@needs_cpu_times
def test_silent_spinning_beside_idle_helpers_is_a_timeout_and_not_a_stall(started, limits):
    child = started("helper=sleep", "mark=ready", "spin")
    seen = []
    outcome = child.watch(limits(deadline_s=1.2, stall_s=0.6), on_usage=seen.append)
    assert (outcome.kind, outcome.exit_code) == ("timeout", None)
    assert "deadline of 1.2 s" in outcome.detail
    assert outcome.usage.cpu_s > 0
    assert outcome.usage.silent_s >= 1.2
    assert seen and all(usage.memory_bytes > MB for usage in seen)
    assert [usage.elapsed_s for usage in seen] == sorted(usage.elapsed_s for usage in seen)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which process waits for a core")
def test_waiting_for_a_core_does_not_count_against_the_deadline(started, limits):
    children = [started("mark=ready", "spin") for _ in range(3)]
    for child in children:
        for process in [psutil.Process(child.pid), *psutil.Process(child.pid).children(recursive=True)]:
            process.cpu_affinity(psutil.Process().cpu_affinity()[:1])
    outcome = children[0].watch(limits(deadline_s=0.8))
    assert outcome.kind == "timeout", "a spinning one is still stopped"
    assert outcome.usage.cpu_s > 0.5 and outcome.usage.starved_s > outcome.usage.cpu_s


def test_stall(started, limits):
    outcome = started("mark=ready", "sleep").watch(limits(stall_s=0.3))
    assert outcome.kind == "stalled"
    assert "no CPU" in outcome.detail


def test_output_alone_is_a_sign_of_life(started, limits):
    assert started("mark=ready", "chatter").watch(limits(deadline_s=1.3, stall_s=1)).kind == "timeout"


@needs_cpu_times
def test_a_busy_helper_is_a_sign_of_life(started, limits):
    child = started("helper=mark=ready,spin", "sleep")
    assert child.watch(limits(deadline_s=1, stall_s=0.6)).kind == "timeout"


def test_the_memory_cap_is_for_the_whole_tree(start, limits):
    child = start("helper=allocate=70,sleep", "allocate=70", "sleep")
    outcome = child.watch(limits(memory_bytes=130 * MB))
    assert outcome.kind == "memory"
    assert "cap of 130 MB" in outcome.detail
    assert outcome.usage.peak_memory_bytes > 130 * MB


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages are shared")
def test_pages_shared_by_forks_count_once(started, limits):
    child = started("allocate=60", "fork_sleepers=4", "mark=ready", "sleep")
    outcome = child.watch(limits(memory_bytes=150 * MB, deadline_s=0.1))
    assert outcome.kind == "timeout"
    assert outcome.usage.memory_bytes > 60 * MB


@posix_only
@pytest.mark.parametrize(("step", "name"), [("segfault", "segmentation fault (SIGSEGV)"), ("abort", "abort (SIGABRT)")])
def test_a_crash_is_named(start, limits, step, name):
    outcome = start(step).watch(limits())
    assert outcome.kind == "crash"
    assert name in outcome.detail


@windows_only
@pytest.mark.parametrize(
    ("steps", "name"),
    [(["read_null"], "access violation"), (["abort"], "abort"), (["enrol", "abort"], "abort (exit code 3)")],
)
def test_a_crash_on_windows_is_named(start, limits, steps, name):
    outcome = start(*steps).watch(limits())
    assert outcome.kind == "crash"
    assert name in outcome.detail


@windows_only
@pytest.mark.parametrize(
    ("low_priority", "load", "kind"), [(True, 100, "timeout"), (True, 50, "stalled"), (False, 100, "stalled")]
)
def test_a_low_priority_on_busy_processors_is_no_stall(started, limits, monkeypatch, low_priority, load, kind):
    monkeypatch.setattr(psutil, "cpu_percent", lambda interval: load)
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda _: SimpleNamespace(user=0, system=0))
    child = started("mark=ready", "sleep", low_priority=low_priority)
    assert child.watch(limits(stall_s=0.3, deadline_s=0.6)).kind == kind


@windows_only
@pytest.mark.parametrize("question", ["name", "cpu_times", "memory_info"])
def test_an_error_about_an_ending_process_does_not_end_the_watch(start, limits, monkeypatch, question):
    def refuse(_):
        raise OSError(errno.EBADF, "Invalid handle")

    monkeypatch.setattr(psutil.Process, question, refuse)
    assert start("sleep=0.3").watch(limits()).kind == "done"


@posix_only
def test_a_kill_from_outside_is_not_taken_for_one_of_the_watchdogs(started, limits):
    child = started("mark=ready", "sleep")
    psutil.Process(child.pid).kill()
    outcome = child.watch(limits())
    assert (outcome.kind, outcome.exit_code) == ("crash", -signal.SIGKILL)
    assert "kill from outside" in outcome.detail


@pytest.mark.parametrize("problem", ["missing program", "not a program", "missing folder", "NUL in an argument"])
def test_a_command_that_cannot_start_is_unavailable(tmp_path, limits, problem):
    (tmp_path / "notes.txt").write_text("text")
    command, cwd = {
        "missing program": (["kiln-no-such-compiler"], None),
        "not a program": ([str(tmp_path / "notes.txt")], None),
        "missing folder": ([sys.executable, "-V"], tmp_path / "gone"),
        "NUL in an argument": ([sys.executable, "a\0b"], None),
    }[problem]
    with Child(command, log_path=tmp_path / "log", cwd=cwd) as child:
        outcome = child.watch(limits())
        assert (outcome.kind, child.pid, child.alive) == ("unavailable", None, False)
    assert command[0] in outcome.detail


def test_an_empty_command_is_refused(tmp_path):
    with pytest.raises(ValueError, match="empty"):
        Child([], log_path=tmp_path / "log")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_reported_full_disk(start, limits):
    assert start("fill_disk=/dev/full").watch(limits()).kind == "disk"


def test_a_full_disk_that_swallows_the_message(tmp_path):
    if not can_mount():
        pytest.skip("needs a mount namespace")
    supervisor = [sys.executable, str(TESTS / "watchdog" / "supervisor.py"), str(tmp_path)]
    command = on_small_disk(tmp_path, supervisor + compiler(tmp_path, f"fill_disk_silently={tmp_path / 'big'}"))
    assert subprocess.check_output(command, env=ENVIRONMENT, text=True) == "disk\n"


@pytest.mark.parametrize(
    ("text", "full"),
    [
        ("fatal error: error writing to /tmp/cc.s: No space left on device", True),
        ("OSError: [WinError 112] Espace insuffisant sur le disque", True),
        ("LINK : fatal error LNK1180", True),
        ("error: no space between tokens", False),
    ],
)
def test_messages_about_a_full_disk(text, full):
    assert reports_full_disk(text) is full


@pytest.mark.parametrize(("number", "kind"), [(errno.ENOSPC, "disk"), (errno.ENOMEM, "memory")])
def test_a_start_that_fails_for_lack_of_resources_blames_no_tool(number, kind):
    assert explain_failed_start("cc", OSError(number, os.strerror(number)))[0] == kind


@pytest.mark.parametrize(
    ("code", "name"),
    [
        (0xC0000005, "access violation (0xC0000005)"),
        (0xC0000005 - 2**32, "access violation (0xC0000005)"),
        (0xC00000FD, "stack overflow (0xC00000FD)"),
        (0xC0000135, "DLL not found (0xC0000135)"),
        (0xC0001234, "Windows status 0xC0001234"),
        (0, None),
        (1, None),
        (0xFFFFFFFF, None),
    ],
)
def test_windows_statuses_have_names(code, name):
    assert describe_exit(code) == name


@pytest.mark.parametrize(
    ("code", "last_words", "oom_killer_ran", "kind"),
    [
        (0xC0000005, "", False, "crash"),
        (0xC0000017, "", False, "memory"),
        (0xC000007F, "", False, "disk"),
        (-9, "", True, "memory"),
        (1, "g++: fatal error: Killed signal terminated program cc1plus", True, "memory"),
        (1, "g++: fatal error: Killed signal terminated program cc1plus", False, "error"),
        (1, "error: expected ';'", True, "error"),
        (-11, "", True, "crash"),
    ],
)
def test_verdicts_on_ends_that_the_system_causes(tmp_path, code, last_words, oom_killer_ran, kind):
    log = Log(tmp_path / "log")
    log.path.write_text(last_words)
    assert explain_exit(code, log, Usage(1, MB, 1, 0, ""), oom_killer_ran=oom_killer_ran)[0] == kind


def test_arguments_environment_and_folders_with_awkward_names(tmp_path, limits):
    folder = tmp_path / "Zoë's 模型 (1) & $HOME; 100%"
    folder.mkdir()
    program = "import os, sys; print(ascii([os.getcwd(), os.environ['WORD'], sys.argv[1], sys.stdin.read()]))"
    outcome = run(
        [sys.executable, "-c", program, folder.name],
        log_path=folder / "new" / "log",
        limits=limits(),
        env={**os.environ, "WORD": folder.name},
        cwd=folder,
    )
    assert outcome.kind == "done"
    assert read_log(folder / "new" / "log").strip() == ascii([str(folder), folder.name, folder.name, ""])
