"""IREE, TensorRT, and `auto`'s choice among the backends."""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from comfyui_kiln.runtime.artifacts.cache import Cache
from comfyui_kiln.runtime.artifacts.history import History
from comfyui_kiln.runtime.settings import Settings
from harness import add_node, has_gpu, lora, relative_error
from support.injection import copy_cache, entries, tamper
from support.servers import start_server, warnings
from support.twins import TOLERANCE, render_twins, settle, twin_workflow

IREE = {"backend": "iree"}
SLOW = pytest.mark.slow
STATIC = {"shapes": "static"}
AUTO = {"backend": "auto"}


@pytest.mark.parametrize("model", ["sd15", *(pytest.param(model, marks=SLOW) for model in ("sdxl", "flux", "wan"))])
def test_iree_is_right_and_follows_a_lora(server, model):
    plain = render_twins(server, model, kiln=IREE, steps=1).assert_right_and_compiled()
    assert "compiled with iree" in plain.report
    patched = render_twins(server, model, kiln=IREE, steps=1, before=[lora(model)])
    assert relative_error(patched.eager_latent, plain.eager_latent) > 10 * TOLERANCE
    assert patched.assert_right_and_compiled().compiles == 0


def test_no_artifact_names_a_folder_of_this_machine(server, cache):
    backends = ["inductor"] if has_gpu() else ["inductor", "iree"]
    for backend in backends:
        render_twins(server, kiln={"backend": backend}, steps=1).assert_right_and_compiled()
    folders = [os.fsencode(f"{folder}{os.sep}") for folder in (sys.prefix, Path.home(), tempfile.gettempdir())]
    files = [path for entry in entries(cache) for path in entry.path.parent.rglob("*") if path.is_file()]
    assert len(files) > 10
    assert not [(path, folder) for path in files for folder in folders if folder in path.read_bytes()]


@pytest.mark.slow
def test_a_flag_that_fails_costs_a_rung_and_that_is_remembered(tmp_path):
    env = {"KILN_FLAGS": json.dumps({"iree": ["--iree-no-such-flag"]}), "CXX": tmp_path / "no-compiler"}
    with start_server(tmp_path, env=env) as flagged:
        twins = render_twins(flagged, kiln=IREE, steps=1)
        assert twins.error < TOLERANCE
        assert twins.share > 0.95
        assert "iree (plain)" in twins.report
        assert twins.failures
        assert all("--iree-no-such-flag" in failure["message"] for failure in twins.failures)
        assert render_twins(flagged, kiln=IREE, steps=1).jobs == []
        assert warnings(flagged) == []


@pytest.mark.skipif(has_gpu(), reason="this is about a machine without a GPU")
def test_a_shared_workflow_that_names_tensorrt_renders_and_says_why(server):
    reason = "TensorRT needs an NVIDIA GPU"
    twins = render_twins(server, kiln={"backend": "tensorrt"})
    assert np.array_equal(twins.latent, twins.eager_latent)
    assert reason in twins.report
    assert (
        reason in render_twins(server, kiln={"backend": "tensorrt", "on_failure": "error"}, checked=False).result.error
    )


@pytest.mark.slow
def test_auto_times_every_backend_and_keeps_the_fastest(warm_cache, tmp_path):
    tamper(warm_cache, "SpatialTransformer", "__import__('time').sleep(1)")
    with start_server(tmp_path, warm_cache, env={"KILN_TRY_ALL": "true"}) as server:
        first = render_twins(server, kiln={**AUTO, "mode": "background"}, options=STATIC)
        assert first.compiled > 0
        settle(server)
        render_twins(server, kiln=AUTO, options=STATIC)
        settle(server)
        assert {(job["backend"], job["recipe"] == "timing") for job in server.status()["jobs"]} == {
            ("inductor", True),
            ("iree", False),
            ("iree", True),
        }

    # Which is faster is the machine's business, so the remembered timings are set here.
    history = History(Cache(Settings(), warm_cache, tmp_path))
    assert all(history.speedup(entry) for entry in entries(warm_cache))
    (slowed,) = (e for e in entries(warm_cache, "SpatialTransformer") if e.key.parts["backend"] == "inductor")
    assert history.speedup(slowed) < 1
    timings = {("ResBlock", "inductor"): 2.0, ("ResBlock", "iree"): 1.5, ("SpatialTransformer", "iree"): 1.2}
    for entry in entries(warm_cache):
        if entry != slowed:
            history.note_speedup(entry, timings.get((entry.key.parts["region"], entry.key.parts["backend"]), 0.9))

    with start_server(tmp_path, warm_cache) as server:
        twins = render_twins(server, kiln=AUTO, options=STATIC)
    assert twins.error < TOLERANCE
    assert twins.jobs == []
    choices = {line.split()[0]: line for line in twins.report.splitlines() if "calls compiled" in line}
    assert "with inductor" in choices["ResBlock"]
    assert "with iree" in choices["SpatialTransformer"]

    for entry in entries(warm_cache, "ResBlock"):
        history.note_speedup(entry, 0.9)
    with start_server(tmp_path, warm_cache) as server:
        twins = render_twins(server, kiln=AUTO, options=STATIC)
    assert twins.compiled > 0 < twins.eager
    assert "not faster than eager" in twins.report


@pytest.mark.slow
def test_auto_builds_with_the_likeliest_backend_only_and_times_nothing(cold, tmp_path):
    cache = copy_cache(cold[0], tmp_path / "cache", without=["SpatialTransformer"])
    with start_server(tmp_path, cache) as server:
        twins = render_twins(server, kiln=AUTO)
        assert twins.error < TOLERANCE
        assert twins.compiled > 0
        settle(server)
        jobs = {(job["backend"], job["recipe"]) for job in server.status()["jobs"]}
        assert jobs == {("inductor", recipe) for recipe in (["wrapper", "trial"] if has_gpu() else ["wrapper"])}


@pytest.mark.slow
def test_auto_goes_back_to_eager_when_real_steps_get_slower(warm_cache, tmp_path):
    tamper(warm_cache, "SpatialTransformer", "__import__('time').sleep(0.5)")
    history = History(Cache(Settings(), warm_cache, tmp_path))
    for entry in entries(warm_cache):
        history.note_speedup(entry, 2.0)
    with start_server(tmp_path, warm_cache, env={"KILN_MODE": "cache-only"}) as server:
        first = render_twins(server, kiln=AUTO, steps=10)
        assert first.error < TOLERANCE
        assert first.compiled > 0
        assert "real steps were slower" in first.report
        assert render_twins(server, kiln=AUTO).compiled == 0


@pytest.mark.skipif(has_gpu(), reason="the rows differ on a GPU")
@pytest.mark.slow
def test_the_benchmark_node(server):
    graph = {name: node for name, node in twin_workflow().items() if name in ("loader", "kiln", "positive", "empty")}
    add_node(
        graph, "benchmark", "KilnBenchmark", model=["kiln", 0], positive=["positive", 0], latent=["empty", 0], cfg=4.0
    )
    add_node(graph, "chart", "SaveImage", images=["benchmark", 1], filename_prefix="chart")
    before = server.status()["calls"]["compiled"]
    outputs = server.render(graph).checked().history["outputs"]
    table = outputs["benchmark"]["text"][0]
    rows = {
        cells[1]: cells
        for cells in ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
        if cells[1:]
    }
    assert server.status()["calls"]["compiled"] > before
    for backend in ("inductor", "iree"):
        _, _, seconds, speed, spread, share, error, build, pictures, _ = rows[backend]
        worst, best = map(float, spread.split(" to "))
        assert worst <= float(speed[:-1]) <= best and float(seconds) > 0
        assert (f"Noise hides whether {backend}" in table) == (pictures == "unclear")
        assert share == "100%"
        assert 0 < float(error) < TOLERANCE
        assert float(build.split()[0]) > 0
        assert pictures in ("never", "unclear") or int(pictures) > 0
    assert "tensorrt was not timed: TensorRT needs an NVIDIA GPU" in table
    assert server.output_path(outputs["chart"]["images"][0]).stat().st_size > 2000
