"""Other nodes' code runs as it would without Kiln, and what it does not touch stays compiled."""

import re
from pathlib import Path

import pytest

from harness import MAIN, PLAIN, add_node, has_gpu, lora, relative_error
from harness.graphs import sampler_id
from support.injection import copy_cache
from support.servers import patch, start_server
from support.twins import TOLERANCE, render_twins, twin_workflow

CHANGED = 5 * TOLERANCE
SAGE = Path(__file__).parents[1] / "support" / "sage"


def assert_patched(twins, earlier, share):
    assert relative_error(twins.eager_latent, earlier.eager_latent) > CHANGED
    # On a GPU, the lone layers of a patched block are no region calls.
    return twins.assert_right_and_compiled(share / 2 if has_gpu() and share < 0.99 else share)


def assert_ran_as_in_eager(server):
    runs = server.post("/test/runs")
    assert runs[sampler_id(MAIN)] == runs[sampler_id(PLAIN)] > 0


@pytest.mark.parametrize(
    ("kind", "share", "reason"),
    [
        ("image_prompt", 0.9, "the patch attn2 reaches it"),
        pytest.param("attention_override", 0.7, "", marks=pytest.mark.slow),
        pytest.param(
            "instance_forward", 0.85, "another pack replaced forward on its FeedForward", marks=pytest.mark.slow
        ),
        ("class_forward", 0.7, "another pack replaced FeedForward.forward"),
        pytest.param("attention_function", 0.7, "another pack replaced the attention function", marks=pytest.mark.slow),
        pytest.param("torch_function", 0.6, "another pack replaced F.gelu", marks=pytest.mark.slow),
        ("hook", 0.85, "a hook is registered on its Linear"),
        pytest.param(
            "mid_step_forward", 0.9, "another pack replaced forward on its FeedForward", marks=pytest.mark.slow
        ),
        ("step_cache", 0.99, ""),
        ("copies_options", 0.99, ""),
        ("copies_block", 0.99, ""),
    ],
)
def test_a_patch_runs_with_its_current_values_as_often_as_in_eager(server, kiln, kind, share, reason):
    previous = plain = render_twins(server, kiln=kiln)
    server.post("/test/runs")
    for place, strength in (("after", 3.0), ("before", -2.0)):
        previous = assert_patched(render_twins(server, kiln=kiln, **{place: [patch(kind, strength)]}), previous, share)
        assert_ran_as_in_eager(server)
    assert previous.compiles == 0
    if kiln["backend"] == "inductor":
        assert reason in previous.report
        assert reason or previous.eager == 0
    again = render_twins(server, kiln=kiln).assert_right_and_compiled(0.99)
    assert (again.compiles, relative_error(again.latent, plain.latent)) == (0, 0)


@pytest.mark.parametrize("kind", ["image_prompt", "attention_function"])
@pytest.mark.slow
def test_a_patch_that_is_there_before_the_first_compile(server, cache, tmp_path, kiln, kind):
    render_twins(server, kiln=kiln, after=[patch(kind, 3.0)])
    copy_cache(cache, tmp_path / "cache", without=["SpatialTransformer", "BasicTransformerBlock", "CrossAttention"])
    with start_server(tmp_path, tmp_path / "cache") as fresh:
        patched = render_twins(fresh, kiln=kiln, after=[patch(kind, 3.0)])
        assert_ran_as_in_eager(fresh)
        assert_patched(patched, render_twins(fresh, kiln=kiln).assert_right_and_compiled(0.99), 0.7)


@pytest.mark.parametrize(
    ("model", "node", "share"),
    [
        ("sd15", ("PerturbedAttentionGuidance", {"scale": 3.0}), 0.9),
        ("sd15", ("TomePatchModel", {"ratio": 0.5}), 0.7),
        ("sd15-two-levels", ("FreeU_V2", {"b1": 1.3, "b2": 1.4, "s1": 0.9, "s2": 0.2}), 0.99),
        (
            "flux",
            (
                "SkipLayerGuidanceDiT",
                {"double_layers": "0", "single_layers": "", "scale": 3.0, "start_percent": 0.0, "end_percent": 1.0}
                | {"rescaling_scale": 0.0},
            ),
            0.99,
        ),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else None,
)
@pytest.mark.slow
def test_comfyuis_own_patches(server, kiln, model, node, share):
    patched = render_twins(server, model, kiln=kiln, after=[node])
    assert_patched(patched, render_twins(server, model, kiln=kiln), share)


@pytest.mark.parametrize("shapes", ["static", pytest.param("dynamic", marks=pytest.mark.slow)])
def test_a_patch_finds_the_options_that_a_compiled_transformer_sets(server, kiln, shapes):
    for size in [{}] if shapes == "static" else [{"size": (128, 64)}, {"size": (64, 192)}]:
        settings = {"kiln": kiln, "options": {"shapes": shapes}, **size}
        plain = render_twins(server, **settings)
        patched = assert_patched(render_twins(server, after=[patch("reads_options", 2.0)], **settings), plain, 0.99)
        assert "SpatialTransformer" in patched.report
        assert patched.compiles == 0


def test_an_unrelated_option_compiles_nothing(server, kiln):
    render_twins(server, kiln=kiln)
    assert render_twins(server, kiln=kiln, after=[patch("unrelated_option")]).assert_right_and_compiled().compiles == 0


@pytest.mark.slow
def test_sage_attention_by_flag_is_called_from_compiled_blocks(server, cache, tmp_path, kiln):
    exact = render_twins(server, kiln=kiln)
    with start_server(tmp_path, cache, flags=["--use-sage-attention"], env={"PYTHONPATH": SAGE}) as sage:
        # IREE cannot call back into Python, so there the layers around the attention are compiled one by one.
        assert_patched(render_twins(sage, kiln=kiln), exact, 0.99 if kiln["backend"] == "inductor" else 0.7)


def test_a_copy_of_what_kiln_leaves_in_the_options_is_small(server):
    server.post("/test/runs")
    render_twins(server, after=[patch("copies_options")]).assert_right_and_compiled()
    assert 0 < server.post("/test/runs")["copied bytes"] < 2000


@pytest.mark.slow
def test_a_replaced_torch_function_is_followed_and_costs_no_artifact(server, cache, tmp_path):
    """Each is there from the server's start, then gone, and then comes after a compiled run."""
    render_twins(server)
    flags = ["--use-pytorch-cross-attention"]
    with start_server(tmp_path, copy_cache(cache, tmp_path / "cache"), flags=flags) as fresh:
        for strength in (3.0, -2.0):
            attention = render_twins(fresh, after=[patch("torch_attention", strength)])
            assert_ran_as_in_eager(fresh)
            operator = render_twins(fresh, after=[patch("tensor_operator", strength)])
            assert_ran_as_in_eager(fresh)
            plain = render_twins(fresh).assert_right_and_compiled(0.99)
            assert plain.compiles == 0

            assert_patched(attention, plain, 0.7)
            assert "another pack replaced torch.nn.functional.scaled_dot_product_attention" in attention.report
            assert relative_error(operator.eager_latent, plain.eager_latent) > CHANGED
            assert operator.error < TOLERANCE and operator.compiled > 0
            assert "Tensor.__mul__ by patch_nodes" in operator.report


@pytest.mark.slow
def test_hypertile(server):
    tiles = "HyperTile", {"tile_size": 32, "swap_size": 1, "max_depth": 0, "scale_depth": False}
    twins = assert_patched(render_twins(server, after=[tiles]), render_twins(server), 0.7)
    assert "CrossAttention: not compiled" not in twins.report
    assert re.search(r"CrossAttention \S+ compiled with", twins.report)


def flop_share(twins):
    return float(re.search(r"([\d.]+)% of its FLOPs ran compiled", twins.report)[1])


@pytest.mark.slow
def test_a_module_that_is_injected_at_loading_is_in_the_first_report(server):
    plain = render_twins(server)
    injected = assert_patched(render_twins(server, after=[patch("injects_module")]), plain, 0.8)
    assert "Motion: not compiled, 0 of 2 calls" in injected.report
    assert injected.compiled == plain.compiled + 2 * (not has_gpu()), "its layer is compiled"


def test_work_that_kiln_never_sees_does_not_count_as_compiled(server):
    graph = twin_workflow(after=[("HarnessCountFlops", {}), patch("unseen_work")])
    unseen, plain = render_twins(server, graph=graph).assert_right_and_compiled(0.99), render_twins(server)
    counts = server.get(f"/harness/flops/{unseen.result.history['prompt'][1]}")
    share = 100 * (1 - sum(counts[sampler_id(MAIN)]) / sum(counts[sampler_id(PLAIN)]))
    assert flop_share(unseen) == pytest.approx(share, abs=0.2)
    assert flop_share(unseen) < 80 < 95 < flop_share(plain)


def test_comfyuis_bypass_lora_keeps_blocks_whole_and_its_strength_compiles_nothing(server):
    if "LoraLoaderBypassModelOnly" not in server.get("/object_info"):
        pytest.skip("This ComfyUI has no bypass LoRAs.")
    previous = render_twins(server)
    for loras in ([lora("sd15")], [lora("sd15", 2.0), lora("sd15", seed=1)]):
        bypassed = [("LoraLoaderBypassModelOnly", inputs) for _, inputs in loras]
        previous = assert_patched(render_twins(server, before=bypassed), previous, 0.99)
    assert previous.compiles == 0
    assert render_twins(server).assert_right_and_compiled(0.99).compiles == 0


def test_the_later_of_two_kiln_nodes_counts(server):
    single = render_twins(server)
    graph = twin_workflow()
    inputs = {"backend": "tensorrt", "mode": "wait", "on_failure": "error"}
    graph["kiln"]["inputs"]["model"] = add_node(graph, "earlier", "KilnCompileModel", model=["loader", 0], **inputs)
    chained = render_twins(server, graph=graph).assert_right_and_compiled()
    assert (chained.compiled, chained.eager) == (single.compiled, 0)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["before", "after"])
def test_kiln_stands_aside_for_cores_compile_node(tmp_path, place):
    core = ("TorchCompileModel", {"backend": "inductor"})
    with start_server(tmp_path) as server:
        twins = render_twins(server, steps=1, plain_branch=False, **{place: [core]})
        eager = render_twins(server, steps=1, kiln=None)
    assert relative_error(twins.latent, eager.latent) < TOLERANCE
    assert (twins.compiled, twins.jobs) == (0, [])
    assert "TorchCompileModel compiles this model" in twins.report
