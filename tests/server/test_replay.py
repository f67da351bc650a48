"""A step that is replayed whole gives the model's result, and whatever changes between two steps is followed."""

import pytest

from harness import has_gpu, lora, relative_error
from support.servers import patch
from support.twins import TOLERANCE, render_twins, replayed

STEPS = 7


@pytest.fixture
def fast(server):
    server.status()  # Kiln imports its runtime at first use.
    server.post("/test/fast_device")
    yield server
    server.post("/test/fast_device")


@pytest.fixture(scope="module")
def unpatched(server):
    twins = render_twins(server, steps=STEPS).assert_right_and_compiled(0.99)
    assert has_gpu() or replayed(twins) == 0, "its blocks are too large for the host to matter"
    return twins


def test_steps_are_replayed_from_run_to_run_and_follow_a_lora(fast, unpatched):
    first, second = (render_twins(fast, steps=STEPS, seed=seed).assert_right_and_compiled(0.99) for seed in (1, 2))
    assert first.compiled == second.compiled == unpatched.compiled
    # One step counts the report's FLOPs, and one is written down. The first run compares one too.
    assert has_gpu() or (replayed(first), replayed(second)) == (STEPS - 3, STEPS - 2)
    assert replayed(second) > 0
    patched = render_twins(fast, steps=STEPS, before=[lora("sd15", 3.0)]).assert_right_and_compiled(0.99)
    assert relative_error(patched.eager_latent, unpatched.eager_latent) > 5 * TOLERANCE
    assert replayed(patched) > 0


@pytest.mark.parametrize(
    "kind",
    [
        "class_forward",
        "function",
        "weight",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("hook", "attribute", "weight_function")),
    ],
)
def test_a_change_between_two_replayed_steps_is_followed(fast, unpatched, kind):
    twins = render_twins(fast, steps=STEPS, after=[patch(f"late_{kind}", 30.0)]).assert_right_and_compiled(0.7)
    # The last two steps move the picture little.
    assert relative_error(twins.eager_latent, unpatched.eager_latent) > max(TOLERANCE, 20 * twins.error)
    assert replayed(twins) > 0


@pytest.mark.slow
@pytest.mark.parametrize("model", ["sd15-two-levels", "sdxl", "flux", "wan"])
def test_other_families_are_replayed(fast, model):
    twins = render_twins(fast, model, steps=STEPS if has_gpu() else 4, size=64).assert_right_and_compiled(0.99)
    assert replayed(twins) > 0
    assert has_gpu() or replayed(twins) == 1


@pytest.mark.slow
def test_a_controlnets_residuals_are_inputs_of_the_replayed_step(fast, unpatched):
    twins = render_twins(fast, steps=STEPS, controlnet=1.0).assert_right_and_compiled()
    assert relative_error(twins.eager_latent, unpatched.eager_latent) > 5 * TOLERANCE
    assert replayed(twins) > 0
