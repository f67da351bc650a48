"""One Kiln node sees other networks, classes and functions from prompt to prompt, and each picture is eager's."""

import pytest

from harness import lora, relative_error, workflow
from support.servers import patch, start_server
from support.twins import TOLERANCE, render_twins, replayed

SMALL = {"size": 32, "steps": 8}


@pytest.fixture
def plain(server):
    """Two pictures, after which its steps are replayed whole."""
    for seed in (1, 0):
        twins = render_twins(server, "wan", seed=seed, **SMALL).assert_right_and_compiled()
    assert replayed(twins) == 6
    return twins


def assert_followed(twins, plain):
    assert relative_error(twins.eager_latent, plain.eager_latent) > 10 * TOLERANCE
    assert twins.error < TOLERANCE
    return twins


@pytest.mark.parametrize("copy", ["deep_clone", "other_network"])
def test_another_network_behind_the_same_node_runs_on_its_own_weights(server, plain, copy):
    if copy == "deep_clone" and "deep_clone" not in str(server.get("/object_info/TestPatch")):
        pytest.skip("This ComfyUI cannot clone a model deeply.")
    # A second branch would not do, as it might copy the network while the first's LoRA is in it.
    expected = server.render(workflow("wan", before=[lora("wan", 3.0)], **SMALL)).latent
    assert relative_error(expected, plain.eager_latent) > 10 * TOLERANCE
    assert replayed(render_twins(server, "wan", seed=5, **SMALL)) > 0
    patched = render_twins(server, "wan", after=[patch(copy), lora("wan", 3.0)], plain_branch=False, **SMALL)
    assert relative_error(patched.latent, expected) < TOLERANCE
    assert patched.eager == 0 < replayed(patched)
    assert replayed(render_twins(server, "wan", seed=2, **SMALL).assert_right_and_compiled()) > 0


def test_layers_that_share_a_weight_for_one_run_have_their_own_in_the_next(server, plain):
    for seed in (3, 0):
        shared = render_twins(server, "wan", after=[patch("shared_weight")], seed=seed, **SMALL)
    assert replayed(assert_followed(shared, plain).assert_right_and_compiled()) > 0
    assert replayed(render_twins(server, "wan", seed=4, **SMALL).assert_right_and_compiled()) > 0


@pytest.mark.slow
def test_an_object_patch_of_a_layers_class_is_followed(server, plain):
    twins = assert_followed(render_twins(server, "wan", after=[patch("subclass", 3.0)], **SMALL), plain)
    assert twins.compiled > 0 < twins.eager
    assert "Scaled is not a type that Kiln knows" in twins.report


@pytest.mark.parametrize("function", ["wraps_silu", "wraps_layer_norm"])
def test_watching_runs_no_wrapper_of_torchs_functions_twice(server, plain, function):
    server.post("/test/runs")
    assert_followed(render_twins(server, "wan", after=[patch(function, 1.5)], **SMALL), plain)
    runs = server.post("/test/runs")
    assert runs["main_sampler"] == runs["plain_sampler"] > 0


@pytest.mark.slow
def test_nor_while_nothing_is_built(tmp_path):
    with start_server(tmp_path) as server:
        server.post("/harness/keep_worker")
        defaults = {"kiln": {"backend": "auto", "mode": "background"}, **SMALL}
        plain = render_twins(server, **defaults)
        twins = assert_followed(render_twins(server, after=[patch("wraps_silu", 1.5)], **defaults), plain)
        assert twins.compiled == 0 < twins.eager
        assert len(set(server.post("/test/runs").values())) == 1


def test_kiln_stands_aside_for_a_network_that_is_no_module_and_says_why(server, plain):
    twins = assert_followed(render_twins(server, "wan", after=[patch("callable_network", 1.5)], **SMALL), plain)
    assert twins.compiled == 0 and "no torch module" in twins.report


@pytest.mark.slow
def test_what_another_node_has_compiled_is_left_to_it(cache, tmp_path):
    # Dynamo cannot trace the attention that ComfyUI takes on a CPU as one graph.
    with start_server(tmp_path, cache, flags=["--use-pytorch-cross-attention"]) as server:
        plain = render_twins(server, "wan", **SMALL).assert_right_and_compiled()
        for kind in ("compiled_function", "compiled_network", "compiled_forward", "compiled_within"):
            twins = assert_followed(render_twins(server, "wan", after=[patch(kind, 1.5)], **SMALL), plain)
            assert (twins.compiled > 0) == (kind == "compiled_function")
            assert ("with torch.compile, so Kiln stands aside" in twins.report) == (kind != "compiled_function")
        assert "error in its own code" not in server.log()
