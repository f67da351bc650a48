"""What happens to the disks under a live server."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import has_gpu
from support.injection import copy_cache, entries
from support.servers import start_server, warnings
from support.twins import TOLERANCE, render_twins

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's namespaces")]

SMALL_DISKS = Path(__file__).parents[1] / "support" / "small_disks"
TINY = {"model": "wan", "options": {"shapes": "static"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its cache and its scratch folder each have a disk, which `inside` reaches. Its settings have a slip."""
    folder = tmp_path_factory.mktemp("disks")
    cache, temp = folder / "cache", folder / "scratch"
    for each in (cache, temp):
        each.mkdir()
    env = {"PYTHONPATH": str(SMALL_DISKS), "KILN_TEST_SMALL_DISKS": f"{cache}{os.pathsep}{temp}"}
    if subprocess.run([sys.executable, "-c", ""], env={**os.environ, **env}).returncode:
        pytest.skip("this system lets no process mount a disk of its own")
    with start_server(folder, cache, env={**env, "KILN_TEMP_DIR": temp, "KILN_CACHE_GB": "1e300"}) as started:
        started.status()
        yield started


def inside(server, name):
    return Path(f"/proc/{server.pid}/root{server.folder / name}")


@contextlib.contextmanager
def full(folder, but_for=0):
    with (folder / "filler").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(folder).free - but_for)
    try:
        yield
    finally:
        (folder / "filler").unlink()


def test_a_cap_out_of_range_is_a_problem_in_the_status(server):
    assert "from 0.001 to 1000000000" in server.status()["problems"][0]


@pytest.mark.parametrize("but_for", [0, 100_000], ids=["at once", "during the build"])
def test_a_full_scratch_folder_is_named_and_the_next_prompt_tries_again(server, but_for):
    server.post("/kiln/cache/clear")
    with full(inside(server, "scratch"), but_for):
        twins = render_twins(server, **TINY)
    assert twins.error < TOLERANCE
    assert {failure["kind"] for failure in twins.failures} == {"disk"}
    assert str(server.folder / "scratch") in twins.failures[0]["message"]
    assert str(server.folder / "scratch") in warnings(server)[0]
    again = render_twins(server, **TINY).assert_right_and_compiled()
    # For a card the build may have fitted, and only its trial not.
    assert again.jobs if has_gpu() else again.compiles > 0


def test_an_artifact_that_cannot_be_copied_for_loading_serves_once_there_is_room(server, tmp_path):
    render_twins(server, **TINY).assert_right_and_compiled()
    copy_cache(copy_cache(inside(server, "cache"), tmp_path), inside(server, "cache"))
    with full(inside(server, "scratch")):
        twins = render_twins(server, **TINY)
    assert (twins.error, twins.compiled) == (0, 0)
    assert f"the disk that holds {server.folder / 'scratch'} is full" in twins.report
    assert render_twins(server, **TINY).assert_right_and_compiled().compiles == 0


def test_a_full_cache_serves_what_it_has(server):
    render_twins(server, **TINY).assert_right_and_compiled()
    with full(inside(server, "cache")):
        render_twins(server, **TINY).assert_right_and_compiled()


def test_files_that_are_cut_to_nothing_cost_a_warning_and_a_build(server):
    render_twins(server, **TINY).assert_right_and_compiled()
    cache = inside(server, "cache")
    count = len(entries(cache))
    for path in filter(Path.is_file, cache.rglob("*")):
        os.truncate(path, 0)
    assert render_twins(server, **TINY).assert_right_and_compiled().compiles == count
    assert "the cache is damaged" in server.log()
    assert f"kiln_cache_entries {count}\n" in server.get("/kiln/metrics").decode()
    assert server.get("/kiln/cache")["entries"] == count
