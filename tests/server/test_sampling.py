"""The compiled path, from a cold cache to a restart."""

import re

import numpy as np
import pytest

from harness import has_gpu, lora, relative_error, workflow
from support.injection import copy_cache, entries, tamper
from support.servers import patch, start_server, warnings
from support.twins import TOLERANCE, node_texts, open_jobs, render_twins, settle

FAMILIES = ["sd15", "sdxl", "flux"]
STATIC = {"shapes": "static"}
# A comparison on a card leaves room for TF32.
SLIGHTLY = 1.02 if has_gpu() else 1.001


@pytest.mark.torch_internals
def test_a_cold_cache_is_built_in_a_child(cold):
    cache, twins, state = cold
    twins.assert_right_and_compiled()
    builds = [job for job in twins.jobs if job["recipe"] not in ("trial", "rehearsal")]
    assert twins.compiles == len(builds) == len(entries(cache)) > 0
    assert twins.cache_hits == 0
    assert all(job["state"] == "done" and job["pid"] for job in twins.jobs)
    assert state["compilers"] == []


@pytest.mark.parametrize("model", ["sd15", *(pytest.param(each, marks=pytest.mark.slow) for each in ("sdxl", "flux"))])
def test_the_latent_is_eagers(server, model):
    render_twins(server, model).assert_right_and_compiled()


def test_another_checkpoint_compiles_nothing(server):
    first = render_twins(server)
    second = render_twins(server, checkpoint_seed=1).assert_right_and_compiled()
    assert relative_error(second.eager_latent, first.eager_latent) > 0.1
    assert second.compiles == 0


@pytest.mark.slow
def test_pytorch_attention_after_a_restart_needs_no_compiler(server, cache, tmp_path):
    for model in FAMILIES:
        render_twins(server, model)
    # The sampler waited only for drafts of the heavy blocks.
    settle(server)
    env = {"CXX": tmp_path / "no-compiler"}
    with start_server(tmp_path, cache, flags=["--use-pytorch-cross-attention"], env=env) as restarted:
        for model in FAMILIES:
            twins = render_twins(restarted, model).assert_right_and_compiled()
            assert twins.cache_hits > 0
        assert restarted.status()["jobs"] == []
        assert restarted.get("/test/state")["compilers"] == []


@pytest.mark.slow
def test_a_warm_run_has_the_bits_of_the_cold_one_and_other_branches_those_of_plain_comfyui(cold, warm_cache, tmp_path):
    with start_server(tmp_path / "with", warm_cache) as restarted:
        warm = render_twins(restarted, options=STATIC, before=[patch("watched")]).assert_right_and_compiled()
        assert restarted.get("/test/state")["swapped"] == 0
    with start_server(tmp_path / "without", kiln=False) as plain:
        expected = plain.render(workflow("sd15")).latent
    assert warm.compiles == 0
    assert np.array_equal(warm.latent, cold[1].latent)
    assert np.array_equal(warm.eager_latent, expected)
    assert not np.array_equal(warm.latent, expected)


@pytest.mark.slow
def test_the_first_picture_does_not_wait_in_background_mode(tmp_path):
    with start_server(tmp_path) as server:
        first = render_twins(server, kiln={"mode": "background"})
        assert open_jobs(server)
        assert np.array_equal(first.latent, first.eager_latent)
        assert first.compiled == 0
        assert "being built in the background" in first.report
        settle(server)
        render_twins(server, kiln={"mode": "background"}).assert_right_and_compiled()
        assert any(
            re.search(r"Compiling, \d+ of \d+.*\nResBlock.*\ncompile.*\d+ s.*GB", text) for text in node_texts(server)
        )


@pytest.mark.slow
def test_the_aotinductor_recipe_runs_too(tmp_path):
    with start_server(tmp_path, env={"KILN_RECIPE": '{"inductor": "aoti"}'}) as server:
        twins = render_twins(server).assert_right_and_compiled()
        assert "inductor (aoti)" in twins.report
        assert server.get("/test/state")["compilers"] == []


@pytest.mark.parametrize(
    ("model", "region", "fault"),
    [
        ("sd15", "SpatialTransformer", "outputs[0] = inputs[0] + (outputs[0] - inputs[0]) * 1.01"),
        # Flux's blocks overwrite their input, so one that does nothing looks right to a careless comparison.
        pytest.param("flux", "SingleStreamBlock", "outputs[0] = inputs[0].clone()", marks=pytest.mark.slow),
        pytest.param("flux", "DoubleStreamBlock", f"outputs[1] = outputs[1] * {SLIGHTLY}", marks=pytest.mark.slow),
        pytest.param("sdxl", "BasicTransformerBlock", f"outputs[0] = outputs[0] * {SLIGHTLY}", marks=pytest.mark.slow),
    ],
)
def test_a_wrong_artifact_is_caught(server, cache, tmp_path, model, region, fault):
    # Static, or a rejected artifact would be followed by a dynamic one that another test built.
    render_twins(server, model, options=STATIC)
    tamper(copy_cache(cache, tmp_path / "cache"), region, fault)
    with start_server(tmp_path, tmp_path / "cache") as tampered:
        twins = render_twins(tampered, model, options=STATIC)
        assert twins.error < TOLERANCE / 20
        assert twins.compiled > 0
        assert twins.eager > 0
        assert [(job["region"], job["failure"]["kind"]) for job in twins.jobs] == [(region, "mismatch")]

        again = render_twins(tampered, model, options=STATIC)
        assert (again.compiled, again.eager, again.jobs) == (twins.compiled, twins.eager, [])
        assert len(warnings(tampered)) == 1
        error = render_twins(tampered, model, kiln={"on_failure": "error"}, options=STATIC, checked=False).result.error
        assert "differs from eager" in error


def test_a_comfyui_that_is_not_understood_renders_in_eager_and_says_so(server):
    server.post("/test/toggle_unknown_comfyui")
    try:
        # A LoRA that no other test uses, or ComfyUI would reuse the node's earlier output.
        settings = {"before": [lora("sd15", 0.123)]}
        twins = render_twins(server, **settings)
        stopped = render_twins(server, kiln={"on_failure": "error"}, checked=False, **settings)
    finally:
        server.post("/test/toggle_unknown_comfyui")
    assert twins.compiled == 0
    assert np.array_equal(twins.latent, twins.eager_latent)
    reason = "this ComfyUI has no comfy.ldm.modules.attention.wrap_attn"
    assert any(reason in text for text in node_texts(server))
    assert reason in stopped.result.error
