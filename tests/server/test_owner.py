"""Settings, folders and caches that belong to the machine's owner."""

import codecs
import json
import sys

import pytest

from support.injection import copy_cache, entries
from support.servers import start_server
from support.twins import open_jobs, render_twins, settle, twin_workflow, wait_for

AWKWARD = "Jörg's (new) 模型 & $HOME #1"


@pytest.mark.slow
def test_every_setting_shows_its_effect_and_origin_in_folders_of_any_name(cold, tmp_path):
    folder, cache, temp = (tmp_path / f"{name} {AWKWARD}" for name in ("comfy", "cache", "temp"))
    copy_cache(cold[0], cache, without=["SpatialTransformer"])
    temp.mkdir()
    file = folder / "user" / "__kiln" / "settings.json"
    file.parent.mkdir(parents=True)
    settings = {"version": 1, "cache_dir": str(cache), "timeout_s": 300, "cache_gigs": 5, "mode": "cached"}
    file.write_bytes(codecs.BOM_UTF8 + json.dumps(settings, indent=1).replace("\n", "\r\n").encode())

    with start_server(folder, env={"KILN_STALL_S": "77", "TMPDIR": temp, "TEMP": temp}) as server:
        twins = render_twins(server, options={"timeout_s": 900, "memory_gb": 6}).assert_right_and_compiled()
        log = server.log()
    assert twins.compiles == len(entries(cache, "SpatialTransformer")) == 1
    for line in (
        f"cache_dir = {cache} ({file})",
        f"timeout_s = 300 ({file}, which limits the 900 of Kiln Options)",
        "memory_gb = 6 (Kiln Options)",
        "stall_s = 77 (KILN_STALL_S)",
        "cache_gb = 10 (default)",
        f"{temp} has a name that compilers trip over",
        "compiled with inductor (wrapper)",
    ):
        assert line in twins.report
    for hint in ('did you mean "cache_gb"?', 'did you mean "cache-only"?'):
        assert hint in twins.report
        assert hint in log


@pytest.mark.skipif(sys.platform != "linux", reason="needs a folder that takes no new files")
@pytest.mark.slow
def test_a_read_only_cache_serves_its_hits(cold, tmp_path):
    cache = copy_cache(cold[0], tmp_path / "cache", without=["SpatialTransformer"])
    # Permissions do not stop root. Every write begins in this folder, and nobody can make one in /proc.
    (cache / "v1" / "tmp").rmdir()
    (cache / "v1" / "tmp").symlink_to("/proc")
    before = entries(cache)
    with start_server(tmp_path, cache) as server:
        twins = render_twins(server).assert_right_and_compiled()
    assert (twins.cache_hits, twins.compiles) == (len(before), 1)
    assert "cannot be written" in twins.report
    assert entries(cache) == before


@pytest.mark.slow
def test_two_servers_build_a_key_once(cold, tmp_path):
    cache = copy_cache(cold[0], tmp_path / "cache", without=["SpatialTransformer"])
    with start_server(tmp_path / "a", cache) as first, start_server(tmp_path / "b", cache) as second:
        prompts = [(server, server.queue(twin_workflow())) for server in (first, second)]
        wait_for(lambda: any("another server" in job["waiting"] for s in (first, second) for job in open_jobs(s)))
        for server, prompt in prompts:
            server.wait(prompt).checked()
            assert server.status()["calls"]["eager"] == 0
        assert first.status()["compiles"] + second.status()["compiles"] == 1


@pytest.mark.slow
def test_a_build_that_never_finds_the_device_free_takes_a_turn(cold, tmp_path):
    cache = copy_cache(cold[0], tmp_path / "cache", without=["SpatialTransformer"])
    background = {"mode": "background"}
    with start_server(tmp_path, cache, env={"KILN_TURN_AFTER_S": "3"}) as server:
        server.status()
        server.post("/test/small_gpu")
        assert render_twins(server, kiln=background).eager > 0
        wait_for(lambda: "VRAM" in open_jobs(server)[0]["waiting"])
        wait_for(lambda: "unloading models" in server.log())
        assert [job["state"] for job in open_jobs(server)] == ["queued"]

        assert render_twins(server, kiln=background).assert_right_and_compiled().compiles == 1
        assert "takes its turn" in server.log()
        settle(server)


@pytest.mark.slow
def test_off_passes_models_through(warm_cache, tmp_path):
    with start_server(tmp_path, warm_cache, env={"KILN_MODE": "off"}) as server:
        twins = render_twins(server)
    assert (twins.error, twins.compiled, twins.eager) == (0, 0, 0)
    assert "mode = off (KILN_MODE)" in twins.report
