"""A portable ComfyUI that has no C++ compiler, and so compiles with IREE."""

import json
from pathlib import Path

import psutil
import pytest

from locations import comfyui_path
from support.injection import copy_cache, survivors
from support.systems import windows_only
from support.twins import TOLERANCE, open_jobs, render_twins, settle, twin_workflow, wait_for
from windows.portable import Portable

pytestmark = windows_only

SMALL = {"model": "wan", "size": 64, "kiln": {"backend": "iree"}}


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    return Portable(tmp_path_factory.mktemp("portable"), comfyui_path())


@pytest.fixture(scope="module")
def started(portable, tmp_path_factory):
    """The server, its first render, and a copy of the cache that the render filled."""
    with portable.start() as server:
        first = render_twins(server, **SMALL)
        assert not first.failures, first.report
        yield server, first, copy_cache(server.folder / "user" / "__kiln", tmp_path_factory.mktemp("warm"))


@pytest.fixture
def server(portable, started):
    """With one block left to build."""
    server, _, warm = started
    server.post("/kiln/retry")
    copy_cache(warm, server.folder / "user" / "__kiln", without=("WanAttentionBlock",))
    yield server
    portable.set_fault("")


def test_the_doctor_builds_with_iree(portable):
    answer = portable.kiln("doctor", "--backend", "iree", "--json")
    assert answer.returncode == 0, answer.stdout + answer.stderr
    assert json.loads(answer.stdout)


def test_it_renders_compiled_and_as_eager_does(started):
    assert started[1].assert_right_and_compiled().compiles > 0


def test_it_survives_a_crashed_compiler(portable, server):
    portable.set_fault("crash")
    twins = render_twins(server, **SMALL)
    assert twins.error < TOLERANCE
    assert twins.compiled > 0
    assert {failure["kind"] for failure in twins.failures} == {"crash"}
    assert "access violation" in twins.failures[0]["message"]
    assert Path(twins.failures[0]["reproducer"], "reproducer.json").is_file()


def test_it_survives_a_hung_compiler(portable, server):
    portable.set_fault("hang")
    twins = render_twins(server, **SMALL, options={"timeout_s": 120})
    assert twins.error < TOLERANCE
    assert twins.compiled > 0
    assert {failure["kind"] for failure in twins.failures} == {"timeout"}
    assert portable.hanging()
    assert not survivors(portable.hanging())


def test_cancel_leaves_no_process(portable, server):
    portable.set_fault("hang")
    prompt = server.queue(twin_workflow(**SMALL))
    pids = [*wait_for(portable.hanging), open_jobs(server)[0]["pid"]]
    temp = Path(server.status()["settings"]["temp_dir"]["value"])
    assert survivors(pids) == pids and list(temp.rglob("setup.json"))
    server.interrupt()
    assert server.wait(prompt).error == "interrupted"
    settle(server)
    assert not survivors(pids)
    wait_for(lambda: not list(temp.rglob("setup.json")), timeout=30)


def test_a_killed_server_leaves_no_process(portable, server):
    """Last, since it ends the server that the others share."""
    portable.set_fault("hang")
    server.queue(twin_workflow(**SMALL))
    pids = [*wait_for(portable.hanging), open_jobs(server)[0]["pid"]]
    assert survivors(pids) == pids
    psutil.Process(server.pid).kill()
    wait_for(lambda: not survivors(pids), timeout=30)
