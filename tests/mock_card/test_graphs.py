"""A CUDA graph is recorded only where it pays and can do no harm."""

import re

import pytest

from harness import ComfyServer, lora, relative_error, workflow
from harness.graphs import vae_workflow
from harness.network_graphs import network_workflow
from mock_card import ALLOCATORS, Durations, graph_cases
from support.servers import NO_ROTATION, PATCH_NODES, patch
from support.twins import render_twins, replayed, twin_workflow, wait_for

TOLERANCE = 0.02
CARD_MB = 8192
SMALL = {"size": 32, "steps": 8}
INSTANT, SLOW = Durations(), Durations(kernel_us=2000, library_us=2000)


@pytest.mark.torch_internals
@pytest.mark.parametrize("allocator", ["cudaMallocAsync", pytest.param("native", marks=pytest.mark.slow)])
def test_the_store_of_graphs(mock_card, allocator):
    card = mock_card(size_mb=CARD_MB)
    assert card.call(graph_cases.run_all, card, env=ALLOCATORS[allocator]) == len(graph_cases.CASES)


@pytest.fixture(scope="module")
def server(tmp_path_factory, mock_card):
    card = mock_card(size_mb=CARD_MB)
    with ComfyServer(
        tmp_path_factory.mktemp("server"), card=card, env=NO_ROTATION, extra_packs=[PATCH_NODES]
    ) as started:
        yield started


@pytest.fixture(autouse=True)
def _usual_card(request):
    yield
    if "server" in request.fixturenames:
        card = request.getfixturevalue("server").card
        card.set_durations(INSTANT)
        card.occupy(0)


def render(server, **settings):
    """The twins, with what the server asked of the card as their `counts`."""
    before = server.card.counts(server.pid)
    twins = render_twins(server, "wan", **{**SMALL, **settings})
    twins.counts = server.card.counts(server.pid) - before
    assert (twins.eager, twins.failures) == (0, []) and twins.compiled > 0, twins.report
    assert 0 < twins.error < TOLERANCE
    return twins


def unload(server):
    server.post("/free", {"unload_models": True})
    wait_for(lambda: server.card.graph_pool_bytes(server.pid) == 0, timeout=30)


@pytest.mark.slow
def test_one_graph_serves_later_runs_across_sizes_loras_and_decodes(server):
    first = render(server, steps=12)
    assert first.counts.captures == 1 and first.counts.graph_launches > 0, first.report
    assert "rehearsal" in {job["recipe"] for job in first.jobs}
    assert render(server, size=48, steps=12).counts.captures == 1
    assert render(server, size=64, steps=12).counts.captures <= 1
    render(server, steps=12)
    # It asks for more than is free, as a decode at 1024×1024 does on most cards.
    server.card.leave_free(1000)
    decode = vae_workflow("sd15", "VAEDecode", size=32)
    # With the model's nodes in the prompt, ComfyUI keeps their results.
    decode["vae"], decode["noise"]["inputs"]["vae"] = decode["loader"], ["vae", 0]
    decode["main_vae"]["inputs"]["vae"], decode["picture"] = ["vae", 0], decode["main"]
    server.render({**decode, **twin_workflow("wan", **{**SMALL, "steps": 12})}).checked()
    server.card.occupy(0)
    for settings in ({"seed": 1}, {"before": [lora("wan", 3.0)]}, {"seed": 2}):
        later = render(server, **settings)
        assert (later.counts.captures, later.counts.graphs_destroyed) == (0, 0), later.report
        assert later.counts.graph_launches == replayed(later) >= SMALL["steps"] // 2
        assert relative_error(later.eager_latent, first.eager_latent) > 3 * TOLERANCE
    unload(server)


@pytest.mark.slow
def test_a_step_that_the_device_bounds_is_not_recorded(server):
    server.card.set_durations(SLOW)
    for seed in (1, 2):
        twins = render(server, size=(48, 32), seed=seed)
        assert (twins.counts.captures, replayed(twins)) == (0, 0)
    assert "the device bounds the step" in twins.report


@pytest.mark.slow
def test_blocks_get_graphs_where_other_code_takes_part_and_keep_them_for_the_next_run(server):
    first, later = (render(server, after=[patch("counts_steps", 0.01)], seed=seed) for seed in (1, 2))
    assert first.counts.captures > 0 == later.counts.captures and later.counts.graph_launches > 0
    assert re.search(r"CUDA graph launches; no step is replayed whole, since other code", later.report)


@pytest.mark.slow
@pytest.mark.parametrize(("free_mb", "reason"), [(900, "push weights off"), (150, "do not stay in place")])
def test_a_model_that_just_fits_or_is_streamed_is_not_recorded(server, free_mb, reason):
    render(server, size=(32, 48), steps=1, checkpoint_seed=free_mb)
    unload(server)
    server.card.leave_free(free_mb)
    twins = render(server, size=(32, 48), steps=12, checkpoint_seed=free_mb)
    assert twins.counts.captures == 0
    assert reason in twins.report


@pytest.mark.slow
def test_a_server_that_died_in_a_recording_leaves_graphs_off_at_the_next_start(server, mock_card, tmp_path):
    render(server, steps=12)
    settings = {"card": mock_card(), "extra_packs": [PATCH_NODES]}
    env = {"KILN_CACHE_DIR": server.folder / "user" / "__kiln"}
    with ComfyServer(tmp_path, env=env, **settings) as doomed, pytest.raises(RuntimeError, match="exited"):
        doomed.render(workflow("wan", kiln={}, after=[patch("aborts_recordings")], size=32, steps=12))
    with ComfyServer(tmp_path, env=env, **settings) as restarted:
        twins = render(restarted, steps=12)
        assert twins.counts.captures == 0 and "the server died while it recorded" in twins.report
        assert "CUDA graphs stay off for this card" in restarted.log()
        restarted.post("/kiln/retry")
        assert render(restarted, steps=12, seed=1).counts.graph_launches > 0


@pytest.mark.slow
def test_a_file_in_another_dtype_needs_no_build_and_keeps_its_graph_from_run_to_run(server):
    render(server)
    runs = [
        render(server, checkpoint_dtype=dtype, seed=seed, steps=12) for dtype in ("bf16", "fp32") for seed in (1, 2)
    ]
    assert [twins.compiles for twins in runs] == [0] * 4
    assert all(twins.counts.captures == 0 < twins.counts.graph_launches for twins in runs[1::2])


@pytest.mark.slow
def test_an_upscalers_tile_that_the_host_bounds_is_one_graph_launch(server):
    graph = network_workflow("esrgan", size=16, frames=12, kiln={}, plain_branch=True, report=True)
    for _ in range(2):
        before = server.card.counts(server.pid)
        twins = render_twins(server, graph=graph)
        assert twins.compiled > 0 == twins.eager and twins.error < TOLERANCE, twins.report
    counts = server.card.counts(server.pid) - before
    # Dynamic VRAM uploads an upscaler for each run, and at new addresses it is recorded again.
    assert counts.captures <= 1 and counts.graph_launches == replayed(twins) >= 10, twins.report
