"""Upscalers, interpolators, encoders, patches and video VAEs in a real server, each through core's node for it."""

import re

import pytest

from harness import SeededFile, add_node, relative_error
from harness.graphs import add_kiln
from harness.network_graphs import network_workflow
from support.twins import TOLERANCE, render_twins, twin_workflow

slow = pytest.mark.slow
DYNAMIC = {"shapes": "dynamic"}


@pytest.fixture
def run(server):
    def run(name, *, options=DYNAMIC, **arguments):
        if name not in server.get("/object_info/HarnessNetwork")["HarnessNetwork"]["input"]["required"]["name"][0]:
            pytest.skip(f"This ComfyUI has no {name}.")
        graph = network_workflow(name, kiln={}, options=options, plain_branch=True, report=True, **arguments)
        twins = render_twins(server, graph=graph)
        assert twins.eager_latent.std() > 0.01
        return twins

    return run


def flop_share(twins):
    return float(re.search(r"([\d.]+)% of its FLOPs", twins.report)[1]) / 100


def assert_mostly_compiled(twins, least=0.9):
    assert flop_share(twins.assert_right_and_compiled(share=0)) > least, twins.report
    return twins


@pytest.mark.parametrize(
    "name", ["esrgan", "span", *(pytest.param(each, marks=slow) for each in ("compact", "swinir", "dat"))]
)
def test_an_upscaler_takes_odd_tiles_and_frames_with_the_same_artifacts(run, name):
    assert_mostly_compiled(run(name, size=(64, 56)))
    tiled = assert_mostly_compiled(run(name, size=(539, 35), frames=2))
    # Inductor sums DAT's channels in another way beyond 4,096 pixels.
    assert tiled.compiles <= (name == "dat"), tiled.report


def test_core_tries_smaller_tiles_when_memory_runs_out(server, run):
    assert_mostly_compiled(run("compact", size=(300, 20), after=[("TestShortOfMemory", {})]))
    assert server.log().count("The tile was too large.") == 2


@slow
def test_an_upscaler_computes_in_half_precision_only_on_request(run):
    exact, halved = run("esrgan"), run("esrgan", options={**DYNAMIC, "precision": "fp16"})
    assert exact.compiled > 0 < halved.compiled
    assert exact.error < 1e-5 < halved.error < 1e-2


@slow
@pytest.mark.parametrize("name", ["rife", "film"])
def test_an_interpolator(run, name):
    assert_mostly_compiled(run(name, size=(128, 64), frames=3), least=0.6)


@slow
@pytest.mark.parametrize("name", ["ltx-upscaler", "hunyuan-upscaler"])
def test_a_latent_upscaler(run, name):
    assert_mostly_compiled(run(name, size=128, frames=3), least=0.7)


@pytest.mark.parametrize("name", ["clip", pytest.param("t5", marks=slow), pytest.param("qwen", marks=slow)])
def test_a_text_encoder_takes_any_length_weighted_tokens_and_a_lora(run, name):
    plain = assert_mostly_compiled(run(name, text="a clay vase in a kiln"))
    weighted = assert_mostly_compiled(run(name, text="a (clay:1.6) vase in a kiln"))
    patched = assert_mostly_compiled(run(name, text="a clay vase in a kiln", after=[("HarnessEncoderLora", {})]))
    for changed in (weighted, patched):
        assert relative_error(changed.eager_latent, plain.eager_latent) > 10 * TOLERANCE
    longer = assert_mostly_compiled(run(name, text="a tall clay vase, " * 40))
    assert patched.compiles == longer.compiles == 0, longer.report


@slow
def test_a_vision_encoder(run):
    assert_mostly_compiled(run("clip-vision", size=112), least=0.8)


@slow
@pytest.mark.parametrize("name", ["wan22-vae", "ltx-vae", "minimax-vae", "seedvr2-vae"])
def test_a_video_vae_whole_and_tiled(run, name):
    assert_mostly_compiled(run(name, size=64, frames=6), least=0.6)
    tiles = {"tile_size": 64, "overlap": 32, "temporal_size": 64, "temporal_overlap": 8}
    tiled = assert_mostly_compiled(run(name, size=(128, 64), frames=6, tiles=tiles), least=0.6)
    assert tiled.compiles <= 2, tiled.report


@slow
def test_a_model_patch(server):
    def graph(strength):
        inputs = {"model_patch": ["patch", 0], "vae": ["vae", 0], "image": ["image", 0], "strength": strength}
        made = twin_workflow("qwen-image", size=64, kiln=None, after=[("QwenImageDiffsynthControlnet", inputs)])
        add_node(made, "vae", "VAELoader", vae_name=SeededFile("vae", "wan").name)
        add_node(made, "image", "HarnessImage", seed=0, width=64, height=64)
        patch = add_node(made, "patch", "HarnessNetwork", name="model-patch")
        made["main_after_0"]["inputs"]["model_patch"] = add_kiln(made, "KilnCompile", {}, None, model=patch)
        return made

    without, patched = (render_twins(server, graph=graph(strength)) for strength in (0.0, 1.0))
    assert relative_error(patched.eager_latent, without.eager_latent) > 10 * TOLERANCE
    assert "Model patch QwenImageBlockWiseControlNet: " in patched.assert_right_and_compiled().report
