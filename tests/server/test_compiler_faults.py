"""Compilers that hang, crash or hoard. One small region is left to build, so that each test pays for one failure."""

import json
import os
import re
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.commands import kiln_command
from support.injection import Faults, copy_cache, survivors
from support.servers import patch, start_server, warnings
from support.twins import TOLERANCE, node_texts, open_jobs, render_twins, settle, twin_workflow, wait_for

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in compiler is a shell script")


class Bench:
    def __init__(self, folder, warm):
        self.faults, self.warm = Faults(folder), warm
        self.cache, self.temp, self.folder = folder / "cache", folder / "temp", folder / "server"
        self.server = None

    def start(self, **env):
        env = {**self.faults.env, "KILN_TEMP_DIR": self.temp, **env}
        self.server = start_server(self.folder, self.cache, env=env)
        return self.server

    def reset(self, fault, without=("SpatialTransformer",)):
        self.faults.set(fault)
        copy_cache(self.warm, self.cache, without=without)

    def scratch(self):
        return list(self.temp.iterdir())

    def render(self, **settings):
        """The picture is right whatever happens."""
        twins = render_twins(self.server, **settings)
        assert twins.error < TOLERANCE
        return twins


@pytest.fixture(scope="module")
def shared_bench(tmp_path_factory, cold):
    bench = Bench(tmp_path_factory.mktemp("faults"), cold[0])
    with bench.start():
        yield bench


@pytest.fixture
def bench(shared_bench):
    shared_bench.server.post("/kiln/retry")
    yield shared_bench
    wait_for(lambda: not psutil.Process(shared_bench.server.pid).children() and not shared_bench.scratch(), timeout=10)


@pytest.fixture
def own_bench(tmp_path, cold):
    return Bench(tmp_path, cold[0])


@pytest.mark.slow
def test_a_compiler_that_spins_is_shown_and_stopped_and_not_waited_for_again(bench):
    bench.reset("spin")
    options = {"timeout_s": 50}
    twins = bench.render(options=options)
    assert twins.compiled > 0
    assert {failure["kind"] for failure in twins.failures} == {"timeout"}
    assert "timeout_s" in twins.failures[0]["message"]
    assert "subprocess.py" in Path(twins.failures[0]["reproducer"], "stacks.txt").read_text()
    assert any(
        re.search(r"at most \d+ s.*\nNo output for \d+ s; .+ is busy", text) for text in node_texts(bench.server)
    )
    assert bench.faults.spinning()
    assert not survivors(bench.faults.spinning())

    assert bench.render(options=options).jobs == []
    bench.faults.set("")
    assert bench.render(options={"timeout_s": 600}).assert_right_and_compiled().compiles == 1


def test_a_crashed_compiler_is_named_and_leaves_a_reproducer(bench, tmp_path):
    bench.reset("crash")
    warned = len(warnings(bench.server))
    twins = bench.render(before=[patch("unrelated_option")])
    assert twins.compiled > 0
    assert {failure["kind"] for failure in twins.failures} == {"crash"}
    (warning,) = warnings(bench.server)[warned:]
    first = twins.failures[0]
    assert first["message"] in warning
    assert "segmentation fault (SIGSEGV)" in warning
    assert "frelated" not in warning
    assert " retry --cache-dir " in warning

    folder = Path(first["reproducer"])
    texts = {path.name: path.read_text(encoding="utf-8") for path in folder.iterdir()}
    assert texts.keys() >= {"reproducer.json", "graph.txt", "commands.txt", "versions.json", "log.txt", "stacks.txt"}
    assert "conv2d" in texts["graph.txt"]
    assert sum(map(len, texts.values())) < 200_000
    for private in ("a secret prompt", os.path.expanduser("~") + os.sep, sys.prefix, str(bench.temp)):
        assert not any(private in text for text in texts.values())

    replayed = kiln_command("repro", folder, "--json", env=bench.faults.env)
    assert (replayed.returncode, json.loads(replayed.stdout)["kind"]) == (1, "crash")

    assert bench.render().jobs == []
    bench.faults.set("")
    assert kiln_command("retry", env={"KILN_CACHE_DIR": bench.cache}).returncode == 0
    assert bench.render().assert_right_and_compiled().compiles == 1


@pytest.mark.slow
def test_an_importer_that_segfaults_takes_only_the_worker(bench):
    bench.reset("importer")
    stopped = render_twins(bench.server, kiln={"backend": "iree", "on_failure": "error"}, checked=False)
    assert "KSampler" in stopped.result.error
    assert "segmentation fault (SIGSEGV)" in stopped.result.error
    assert "sitecustomize.py" in Path(stopped.failures[0]["reproducer"], "stacks.txt").read_text()

    twins = bench.render(kiln={"backend": "iree"})
    assert twins.compiled == 0
    assert "segmentation fault (SIGSEGV)" in twins.report


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [("refuse", "compiler", "refuses"), ("disk", "disk", "No space")],
)
@pytest.mark.slow
def test_other_failures_are_told_apart(bench, fault, kind, words):
    bench.reset(fault)
    twins = bench.render()
    assert twins.failures[0]["kind"] == kind
    assert words in twins.failures[0]["message"]
    # The disk has room, so the next prompt tries again.
    assert [failure["kind"] for failure in bench.render().failures] == ["disk"] * (kind == "disk")


@pytest.mark.slow
def test_a_memory_cap_is_enforced_and_a_higher_one_tried(bench):
    bench.reset("", without=("SpatialTransformer", "ResBlock"))
    twins = bench.render(options={"memory_gb": 0.1})
    assert [failure["kind"] for failure in twins.failures] == ["memory"]
    assert "memory_gb" in twins.failures[0]["message"]
    assert bench.render(options={"memory_gb": 0.1}).jobs == []
    bench.reset("")
    assert bench.render(options={"memory_gb": 8}).assert_right_and_compiled().compiles == 1


def test_a_broken_worker_costs_one_failure(bench):
    bench.reset("broken", without=("SpatialTransformer", "ResBlock"))
    bench.render(kiln={"mode": "background"})
    settle(bench.server)
    twins = bench.render()
    assert twins.jobs == []
    assert "DLL load failed" in twins.report
    failed = [job for job in bench.server.status()["jobs"] if "DLL load" in str(job["failure"])]
    assert [job["failure"]["kind"] for job in failed] == ["unavailable"]


@pytest.mark.slow
def test_a_missing_compiler_costs_one_failure_until_it_is_installed(bench):
    bench.reset("", without=("ResBlock",))
    bench.faults.compiler.unlink()
    try:
        twins = bench.render()
        assert [failure["kind"] for failure in twins.failures] == ["unavailable"]
        assert "To install" in twins.failures[0]["message"]
        assert twins.compiled > 0
        assert bench.render().jobs == []
    finally:
        bench.faults.install_compiler()
    assert bench.render().assert_right_and_compiled().compiles == 2


def test_cancel_ends_a_build_that_ignores_signals_and_is_no_failure(bench):
    server = bench.server
    bench.reset("spin")
    prompt = server.queue(twin_workflow())
    pids = wait_for(bench.faults.spinning)
    (job,) = open_jobs(server)
    pressed = time.monotonic()
    server.interrupt()
    wait_for(lambda: any(event["type"] == "execution_interrupted" for event in server.events()))
    assert time.monotonic() - pressed < 2
    assert server.wait(prompt).error == "interrupted"
    assert not survivors([*pids, job["pid"]])
    settle(server)
    assert [listed["state"] for listed in server.status()["jobs"] if listed["id"] == job["id"]] == ["cancelled"]

    # It is ordered again, this time in the background, at low priority, where a route cancels it.
    bench.faults.set("spin")
    bench.render(kiln={"mode": "background"})
    pids = wait_for(bench.faults.spinning)
    (job,) = open_jobs(server)
    assert psutil.Process(job["pid"]).nice() > psutil.Process(server.pid).nice()
    assert server.post(f"/kiln/jobs/{job['id']}/cancel") == {"cancelled": True}
    settle(server)
    assert not survivors([*pids, job["pid"]])


@pytest.mark.slow
def test_a_killed_server_leaves_no_process_and_its_scratch_is_swept(own_bench):
    bench = own_bench
    bench.reset("spin")
    with bench.start() as server:
        server.queue(twin_workflow())
        pids = [*wait_for(bench.faults.spinning), open_jobs(server)[0]["pid"]]
        assert bench.scratch()
        server.kill()
        wait_for(lambda: not survivors(pids), timeout=10)

    bench.faults.set("stall")
    with bench.start(KILN_STALL_S="2") as server:
        assert server.status()["jobs"] == []
        assert bench.scratch() == []
        assert bench.render().failures[0]["kind"] == "stalled"
