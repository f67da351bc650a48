"""Which calls are compared with eager: few at once, and all in their turn."""

import numpy as np
import pytest

from harness import relative_error
from support.injection import copy_cache, tamper
from support.servers import NO_ROTATION, start_server
from support.twins import TOLERANCE, render_twins

WAN = {"model": "wan", "size": 64, "steps": 1, "options": {"shapes": "dynamic"}}
KINDS_OF_BLOCK, CALLS = 3, 4


@pytest.fixture(scope="module")
def built(server, cache):
    render_twins(server, **WAN).assert_right_and_compiled()
    return cache


def test_trust_carries_to_near_sizes_and_across_a_restart_with_the_same_bits(built, tmp_path):
    cache = copy_cache(built, tmp_path / "cache")

    def render(**changes):
        twins = render_twins(server, **{**WAN, **changes}).assert_right_and_compiled(0.99)
        assert twins.compiles == 0
        return twins

    with start_server(tmp_path, cache, env=NO_ROTATION) as server:
        first, near = render(), render(size=(80, 64))
        assert (first.comparisons, near.comparisons) == (KINDS_OF_BLOCK, 0)
        assert render(size=256).comparisons > 0, "far beyond"
        assert render(cfg=1.0).comparisons > 0, "a batch of one may take other code"
    with start_server(tmp_path, cache, env={"KILN_CHECK_PERCENT": "0.001"}) as server:
        for before, after in ((first, render()), (near, render(size=(80, 64)))):
            assert after.comparisons == 0 and np.array_equal(before.latent, after.latent)


def test_the_rotation_finds_what_goes_wrong_later_and_that_step_is_redone(built, tmp_path):
    cache, marker = copy_cache(built, tmp_path / "cache"), tmp_path / "wrong"
    tamper(cache, "WanAttentionBlock", f"if __import__('os').path.exists({str(marker)!r}): outputs[0] = outputs[0] * 2")
    with start_server(tmp_path, cache, env={"KILN_CHECK_PERCENT": "1000000"}) as server:
        # In a run's first step, the turn may fall on a region that is too light to be compiled.
        first, *later = (render_twins(server, **WAN).assert_right_and_compiled(0.99) for _ in range(CALLS))
        assert max(twins.comparisons for twins in later) == 1
        assert all(np.array_equal(first.latent, twins.latent) for twins in later)

        marker.touch()
        for _ in range(2 * CALLS):
            if (twins := render_twins(server, **WAN)).failures:
                break
            assert twins.error > 10 * TOLERANCE
        assert [failure["kind"] for failure in twins.failures] == ["mismatch"]
        assert relative_error(twins.latent, first.eager_latent) < TOLERANCE
