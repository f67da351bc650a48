"""Whatever changes the weights reaches compiled code, and compiles nothing."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import MAIN, PLAIN, add_node, has_gpu, lora, model_file, relative_error
from harness.graphs import sampler_id
from support.servers import patch
from support.twins import TOLERANCE, render_twins, twin_workflow, wait_for

CHANGED = 10 * TOLERANCE
A, HALF_A, B = lora("sd15"), lora("sd15", 0.5), lora("sd15", seed=1)


def assert_follows(twins, earlier):
    assert relative_error(twins.eager_latent, earlier.eager_latent) > CHANGED
    assert twins.assert_right_and_compiled().compiles == 0
    return twins


def test_loras_before_and_after_the_node(server, kiln):
    first = previous = render_twins(server, kiln=kiln).assert_right_and_compiled()
    for loras in ({"before": [A]}, {"after": [HALF_A]}, {"before": [A], "after": [B]}, {}):
        previous = assert_follows(render_twins(server, kiln=kiln, **loras), previous)
    assert np.array_equal(previous.latent, first.latent)


def test_a_merge(server, kiln):
    plain = render_twins(server, kiln=kiln)
    graph = twin_workflow(kiln=kiln)
    other = add_node(graph, "other", "UNETLoader", unet_name=model_file("sd15", 1).name, weight_dtype="default")
    for branch in (MAIN, PLAIN):
        inputs = graph[sampler_id(branch)]["inputs"]
        inputs["model"] = add_node(
            graph, f"{branch}_merge", "ModelMergeSimple", model1=inputs["model"], model2=other, ratio=0.5
        )
    assert_follows(render_twins(server, graph=graph), plain)


@pytest.mark.skipif(has_gpu(), reason="ComfyUI 0.33 itself fails on hooks with dynamic VRAM and --fp32-unet")
def test_a_hook_lora(server, kiln):
    plain = render_twins(server, kiln=kiln)
    graph = twin_workflow(kiln=kiln)
    hooks = add_node(
        graph, "hooks", "CreateHookLora", lora_name=A[1]["lora_name"], strength_model=1.0, strength_clip=0.0
    )
    for side in ("positive", "negative"):
        inputs = {"cond_NEW": [side, 0], "strength": 1.0, "set_cond_area": "default", "hooks": hooks}
        hooked = add_node(graph, f"hooked_{side}", "ConditioningSetProperties", **inputs)
        for branch in (MAIN, PLAIN):
            graph[sampler_id(branch)]["inputs"][side] = hooked
    assert_follows(render_twins(server, graph=graph), plain)
    assert np.array_equal(render_twins(server, kiln=kiln).latent, plain.latent)


def test_a_weight_that_is_patched_at_each_call(server, kiln):
    plain = render_twins(server, kiln=kiln)
    assert_follows(render_twins(server, kiln=kiln, after=[patch("weight_wrapper", 3.0)]), plain)
    server.post("/free", {"unload_models": True, "free_memory": True})


@pytest.mark.skipif(has_gpu(), reason="tests/gpu offloads for real")
def test_a_lora_on_a_partly_loaded_model(server, kiln):
    plain = render_twins(server, kiln=kiln)
    assert_follows(render_twins(server, kiln=kiln, before=[A], after=[patch("partial_load", 0.3)]), plain)
    assert server.post("/test/runs")["patched at each call"] > 0


@pytest.mark.slow
def test_two_checkpoints_in_turn_level_off_and_are_let_go(server, kiln):
    render_twins(server, kiln=kiln)
    turns = [
        twin_workflow(kiln=kiln, steps=1, checkpoint_seed=seed, before=[patch("watched"), lora("sd15", seed=seed)])
        for seed in (0, 1)
    ]
    first, resident = {}, []
    for turn in range(20):
        twins = render_twins(server, graph=turns[turn % 2]).assert_right_and_compiled()
        assert twins.compiles == 0
        assert np.array_equal(first.setdefault(turn % 2, twins.latent), twins.latent)
        resident.append(server.get("/test/state")["resident"])
    assert relative_error(first[0], first[1]) > CHANGED
    # A model that stayed behind at each turn would add ten times its size.
    assert min(resident[-4:]) - max(resident[2:6]) < 2 * model_file("sd15").ensure().stat().st_size

    assert server.get("/test/state")["live_models"] > 0
    server.post("/free", {"unload_models": True, "free_memory": True})
    wait_for(lambda: server.get("/test/state")["live_models"] == 0, timeout=30)
    assert render_twins(server, graph=turns[0]).assert_right_and_compiled().compiles == 0


def test_a_model_saved_after_the_node_is_unchanged(server, kiln):
    render_twins(server, kiln=kiln).assert_right_and_compiled()
    graph = twin_workflow(kiln=kiln)
    for source in ("kiln", "loader"):
        add_node(graph, f"save_{source}", "ModelSave", model=[source, 0], filename_prefix=f"saved/{source}")
    render_twins(server, graph=graph).assert_right_and_compiled()
    after, before = (
        load_file(max((server.folder / "output" / "saved").glob(f"{name}*"))) for name in ("kiln", "loader")
    )
    assert after.keys() == before.keys()
    assert all(np.array_equal(after[name], before[name]) for name in before)
