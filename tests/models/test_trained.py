"""Trained weights, whose outliers seeded ones lack. They come from the model hub."""

import pytest

from harness.network_graphs import network_workflow
from harness.photo import lacks_weights, photo_pixels, psnr, round_trip
from support.twins import render_twins

pytestmark = pytest.mark.slow


def render(server, graph):
    twins = render_twins(server, graph=graph, checked=False)
    if lacks_weights(twins.result):
        pytest.skip("The model hub cannot be reached.")
    twins.result.checked()
    return twins.assert_right_and_compiled()


def test_a_photo_comes_through_the_sd_vae_as_it_does_without_kiln(server):
    twins = render(server, round_trip(server, {}))
    assert psnr(twins.eager_latent, photo_pixels()) > 25
    assert psnr(twins.latent, twins.eager_latent) > 90


def test_t5_reads_a_prompt_as_it_does_without_kiln(server):
    text = "a (tabby:1.3) cat asleep beside a warm brick kiln, photographed at dusk"
    twins = render(server, network_workflow("trained-t5", text=text, kiln={}, plain_branch=True, report=True))
    assert twins.error < 2e-5
