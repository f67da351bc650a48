"""KilnCompileVAE through a real server, against the VAE as it was loaded."""

import asyncio
import contextlib
import copy
import re

import pytest
import torch

from comfyui_kiln.runtime.artifacts.cache import Cache
from comfyui_kiln.runtime.artifacts.history import History
from comfyui_kiln.runtime.settings import Settings
from harness.graphs import vae_workflow
from support.injection import entries, tamper
from support.servers import start_server
from support.twins import render_twins

TILES = {"tile_size": 64, "overlap": 0, "temporal_size": 8, "temporal_overlap": 4}


@pytest.fixture
def run_vae(server, backend):
    def run(vae, node, share=0.999, **arguments):
        graph = vae_workflow(vae, node, kiln={"backend": backend}, plain_branch=True, report=True, **arguments)
        twins = render_twins(server, graph=graph)
        twins.assert_right_and_compiled(share)
        # A picture that is clamped to black and white would hide a difference.
        assert twins.eager_latent.std() > 0.05
        return twins

    return run


@pytest.mark.parametrize("node", ["VAEDecode", pytest.param("VAEEncode", marks=pytest.mark.slow)])
def test_pictures_whole_and_then_tiled_with_the_same_artifacts(run_vae, node):
    dynamic = {"shapes": "dynamic"}
    run_vae("sd15", node, size=(48, 32), options=dynamic)
    tiled = run_vae("sd15", f"{node}Tiled", size=(80, 48), options=dynamic, **TILES)
    assert tiled.compiles == 0, tiled.report


@pytest.mark.slow
@pytest.mark.parametrize("node", ["VAEDecode", "VAEEncode"])
def test_video_whole_longer_and_tiled(run_vae, node):
    # The first chunks take other code, for a few frames, and stay uncompiled.
    assert run_vae("wan", node, 0.5, size=32, frames=25).compiles <= (12 if node == "VAEDecode" else 16)
    longer = run_vae("wan", node, 0.6, size=32, frames=33)
    assert longer.compiles == 0, longer.report
    run_vae("wan", f"{node}Tiled", 0.3, size=32, frames=33, **TILES | {"temporal_size": 24})


@pytest.mark.slow
def test_the_layers_that_a_pack_calls_one_by_one_are_compiled(run_vae):
    twins = run_vae("sd15", "TestWalkingDecode", size=32, options={"shapes": "dynamic"})
    assert float(re.search(r"([\d.]+)% of its FLOPs", twins.report)[1]) > 90, twins.report


@pytest.mark.slow
def test_auto_goes_back_to_eager_when_real_decodes_get_slower(tmp_path):
    def decode(server, backend):
        graph = vae_workflow("sd15", "VAEDecode", size=32, kiln={"backend": backend}, plain_branch=True, report=True)
        return render_twins(server, graph=graph)

    cache = tmp_path / "cache"
    with start_server(tmp_path, cache) as server:
        decode(server, "inductor").assert_right_and_compiled()
    tamper(cache, "Upsample", "__import__('time').sleep(0.5)")
    history = History(Cache(Settings(), cache, tmp_path))
    for entry in entries(cache):
        history.note_speedup(entry, 2.0)
    with start_server(tmp_path, cache, env={"KILN_MODE": "cache-only"}) as server:
        decodes = [decode(server, "auto") for _ in range(9)]
    # One decode counts the FLOPs, three are timed, and two more have an uncompiled one timed beside them.
    assert [twins.compiled > 0 for twins in decodes] == [True] * 6 + [False] * 3
    assert "real steps were slower" in decodes[-1].report


def test_a_compiled_vae_keeps_its_class_and_a_copy_of_it_is_its_own(comfyui, monkeypatch, tmp_path):
    import comfy.sd
    from comfy_execution.utils import CurrentNodeContext

    from comfyui_kiln.runtime.attach import defaults, holders, node_runs, wires
    from comfyui_kiln.runtime.engine import Engine
    from comfyui_kiln.runtime.options import NodeOptions

    class VAE(comfy.sd.VAE):
        def __init__(self):
            self.first_stage_model, self.gain = torch.nn.Identity(), 1

        def decode(self, samples):
            return samples * self.gain

    async def decode(vae):
        with CurrentNodeContext("prompt", "node"):
            return vae.decode(torch.ones(1))

    with contextlib.closing(Engine(tmp_path)) as engine, torch.inference_mode():
        for module in (defaults, holders, node_runs, wires):
            monkeypatch.setattr(module, "engine", lambda: engine)
        attached = wires.attach(plain := VAE(), NodeOptions())
        assert type(attached) is VAE
        assert (asyncio.run(decode(plain)), len(engine.journal.runs)) == (1, 0)
        for count, twin in enumerate((copy.copy(attached), copy.deepcopy(attached)), 1):
            twin.gain = 3
            assert (asyncio.run(decode(twin)), len(engine.journal.runs)) == (3, count)
