"""What only a graphics card can show, with ComfyUI's own defaults: half precision, its allocator and its paging."""

import numpy as np
import pytest

from harness import ComfyServer, has_gpu, lora, relative_error
from support.twins import render_twins, settle

pytestmark = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")

# Both sides round to 16 bits, each in its own order.
TOLERANCES = {"sd15-two-levels": 0.02, "sdxl": 0.02, "flux": 0.03, "wan": 0.02}


def assert_close_and_compiled(twins, model):
    assert (twins.eager, twins.failures) == (0, []), twins.report
    assert twins.compiled > 0
    assert 0 < twins.error < TOLERANCES[model]
    return twins


@pytest.mark.parametrize("model", TOLERANCES)
def test_half_precision_follows_a_lora_however_the_weights_are_kept(tmp_path, model):
    for index, flags in enumerate(([], ["--highvram"], ["--novram"])):
        with ComfyServer(tmp_path, flags=flags) as server:
            bare = assert_close_and_compiled(render_twins(server, model), model)
            patched = assert_close_and_compiled(render_twins(server, model, before=[lora(model, 3.0)]), model)
        assert relative_error(patched.eager_latent, bare.eager_latent) > 3 * TOLERANCES[model]
        assert patched.compiles == 0
        assert (bare.compiles > 0) == (index == 0)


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


def test_high_effort_builds_anew(tmp_path):
    with ComfyServer(tmp_path) as server:
        normal, high = (
            assert_close_and_compiled(render_twins(server, "wan", options={"effort": effort}), "wan")
            for effort in ("normal", "high")
        )
    assert high.compiles == normal.compiles > 0
