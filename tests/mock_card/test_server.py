"""Kiln in a real server with ComfyUI's default flags, on the mock card. `--card` runs many more tests so."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from harness import ComfyServer, lora, model_file, relative_error
from harness.graphs import vae_workflow
from mock_card import Durations
from support.quantised import FP8, loaded_by
from support.twins import render_twins, settle

MODEL = "wan"
DEFAULTS = {"backend": "auto", "mode": "background"}
# Both sides round to 16 bits, each in its own order.
TOLERANCE = 0.02
CARD_MB = 8192
# Launches outweigh the host's real time, so that what `auto` measures does not depend on this machine.
DURATIONS = Durations(kernel_us=10_000, library_us=10_000)


@pytest.fixture(scope="module")
def card(mock_card):
    return mock_card(size_mb=CARD_MB, durations=DURATIONS)


@pytest.fixture(scope="module")
def server(tmp_path_factory, card):
    with ComfyServer(tmp_path_factory.mktemp("server"), card=card) as started:
        yield started


@pytest.fixture(scope="module")
def first_render(server):
    """The builds and trials that it asked for are done."""
    twins = render_twins(server, MODEL, kiln=DEFAULTS)
    settle(server)
    return twins


def render_compiled(server, tolerance=TOLERANCE, **settings):
    before = server.card.counts(server.pid)
    twins = render_twins(server, **{"model": MODEL, **settings})
    assert (twins.eager, twins.failures) == (0, []), twins.report
    assert twins.compiled > 0
    assert (server.card.counts(server.pid) - before).triton_launches > 0
    assert 0 < twins.error < tolerance
    return twins


def test_the_default_widgets_render_in_eager_and_then_compiled(server, first_render):
    assert np.array_equal(first_render.latent, first_render.eager_latent)
    second = render_twins(server, MODEL, kiln=DEFAULTS)
    assert second.compiled > 0, second.report
    assert (second.compiles, second.failures) == (0, [])
    assert 0 < second.error < TOLERANCE


def test_a_lora_is_followed_with_no_build(server, first_render):
    patched = render_compiled(server, before=[lora(MODEL, 3.0)])
    assert relative_error(patched.eager_latent, first_render.eager_latent) > 3 * TOLERANCE
    assert patched.compiles == 0


def test_an_fp8_file(server, first_render):
    path = server.folder / "models" / "diffusion_models" / "fp8.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = load_file(model_file(MODEL).ensure())
    save_file({name: tensor.to(FP8) for name, tensor in tensors.items()}, path)
    loader = "UNETLoader", {"unet_name": path.name, "weight_dtype": "default"}
    twins = render_compiled(server, graph=loaded_by(loader, "inductor", MODEL))
    assert twins.compiles > 0, "ComfyUI keeps such weights in fp8, which takes other artifacts"
    assert not np.array_equal(twins.eager_latent, first_render.eager_latent)


def test_a_model_that_does_not_fit_is_streamed(server, card, first_render):
    def uploaded_bytes(steps):
        before = card.counts(server.pid)
        render_compiled(server, steps=steps, checkpoint_seed=1)
        return (card.counts(server.pid) - before).uploaded_bytes

    card.leave_free(150)
    try:
        uploaded_bytes(1)
        # Each of the two branches takes two steps more.
        per_step = (uploaded_bytes(4) - uploaded_bytes(2)) / 4
    finally:
        card.occupy(0)
    assert per_step > model_file(MODEL).ensure().stat().st_size / 2


def test_the_vae(server):
    graph = vae_workflow("sd15", "VAEDecode", size=32, kiln={}, plain_branch=True, report=True)
    twins = render_compiled(server, tolerance=0.05, graph=graph)
    # A picture that is clamped to black and white would hide a difference.
    assert twins.eager_latent.std() > 0.05
