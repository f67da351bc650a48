"""What only a graphics card can show, with ComfyUI's own defaults: half precision, its allocator and its paging."""

import re
from pathlib import Path

import numpy as np
import pytest

from harness import ComfyServer, has_gpu, lora, relative_error
from support.quantised import fast_fp8, fp8_tensors, gguf_style, int8_tensors, loaded_by, plain_fp8, scaled_fp8
from support.twins import render_twins, settle

pytestmark = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")

# Both sides round to 16 bits, each in its own order.
TOLERANCES = {"sd15": 0.02, "sd15-two-levels": 0.02, "sdxl": 0.02, "flux": 0.03, "wan": 0.02}


def assert_close_and_compiled(twins, model):
    assert (twins.eager, twins.failures) == (0, []), twins.report
    assert twins.compiled > 0
    assert 0 < twins.error < TOLERANCES[model]
    return twins


@pytest.mark.parametrize("model", ["sd15-two-levels", "sdxl", "flux", "wan"])
def test_half_precision_follows_a_lora_however_the_weights_are_kept(tmp_path, model):
    for index, flags in enumerate(([], ["--highvram"], ["--novram"])):
        with ComfyServer(tmp_path, flags=flags) as server:
            bare = assert_close_and_compiled(render_twins(server, model), model)
            patched = assert_close_and_compiled(render_twins(server, model, before=[lora(model, 3.0)]), model)
        assert relative_error(patched.eager_latent, bare.eager_latent) > 3 * TOLERANCES[model]
        assert patched.compiles == 0
        assert (bare.compiles > 0) == (index == 0), bare.report


def test_background_builds_wait_for_the_sampler_and_auto_times_them(tmp_path):
    widgets = {"backend": "auto", "mode": "background"}
    with ComfyServer(tmp_path) as server:
        first = render_twins(server, "wan", kiln=widgets)
        assert np.array_equal(first.latent, first.eager_latent)
        settle(server)
        second = render_twins(server, "wan", kiln=widgets)
    assert second.compiled > 0, second.report
    assert second.error < TOLERANCES["wan"]
    assert second.compiles == 0


@pytest.mark.parametrize(
    "flags", [[], ["--highvram"], ["--disable-cuda-malloc"]], ids=["paged", "resident", "native allocator"]
)
def test_whole_steps_replay_as_cuda_graphs_that_follow_the_weights(tmp_path, flags):
    model = "sd15"

    def render(**settings):
        twins = render_twins(server, model, steps=8, **settings)
        assert re.search(r"replayed whole; \d+ CUDA graph launch", twins.report), twins.report
        return assert_close_and_compiled(twins, model)

    with ComfyServer(tmp_path, flags=flags) as server:
        bare = render()
        for change in ({"before": [lora(model, 3.0)]}, {"checkpoint_seed": 1}):
            assert relative_error(render(**change).eager_latent, bare.eager_latent) > 3 * TOLERANCES[model]
        assert np.array_equal(render().latent, bare.latent)
        server.post("/free", {"unload_models": True, "free_memory": True})
        assert np.array_equal(render().latent, bare.latent)


def test_blocks_replay_as_cuda_graphs_where_other_code_acts_between_them(tmp_path):
    free_u = "FreeU_V2", {"b1": 1.3, "b2": 1.4, "s1": 0.9, "s2": 0.2}
    with ComfyServer(tmp_path) as server:
        twins = render_twins(server, "sd15-two-levels", steps=8, after=[free_u])
    assert re.search(
        r"\d+ CUDA graph launches; no step is replayed whole, since other code",
        assert_close_and_compiled(twins, "sd15").report,
    ), twins.report


def test_one_setting_turns_graphs_off(tmp_path):
    with ComfyServer(tmp_path, env={"KILN_GRAPHS": "false"}) as server:
        twins = render_twins(server, "wan", steps=8)
    assert "CUDA graph" not in assert_close_and_compiled(twins, "wan").report


@pytest.mark.parametrize("weights", [plain_fp8, fast_fp8, scaled_fp8, fp8_tensors, int8_tensors, gguf_style])
def test_quantised_weights_whose_first_use_has_a_lora(tmp_path, weights):
    packs = [Path(__file__).parents[1] / "models" / "packs" / "packed_weights.py"]
    with ComfyServer(tmp_path, extra_packs=packs) as server:
        loader = weights(server)
        # ComfyUI rounds a LoRA into paged weights after their first use, so only later renders are twins.
        first, patched, bare = (
            render_twins(server, graph=loaded_by(loader, "inductor", before=loras))
            for loras in ([lora("sd15", 3.0)], [lora("sd15", 3.0)], [])
        )
        unrounded = [render_twins(server, before=loras).eager_latent for loras in ([lora("sd15", 3.0)], [])]
    for twins, exact in zip((patched, bare), unrounded, strict=True):
        rounding = relative_error(twins.eager_latent, exact)
        assert relative_error(patched.eager_latent, bare.eager_latent) > 3 * rounding
        assert twins.error < max(1.5 * rounding, TOLERANCES["sd15"])
    for twins in (first, patched, bare):
        assert not twins.failures
        assert twins.compiled > 0
        assert not re.search(r"(Block|Transformer)[^:]*: not compiled", twins.report)
    assert patched.compiles == bare.compiles == 0
