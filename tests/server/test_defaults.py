"""What users get without touching a widget: `auto`, in the background, on a queue that keeps running."""

import re
from collections import Counter

import numpy as np
import pytest

from comfyui_kiln.runtime.settings import load_settings
from comfyui_kiln.runtime.switch import ApplySwitch
from harness import add_node, compiled_share, relative_error, workflow
from harness.graphs import vae_workflow
from support.injection import copy_cache
from support.servers import patch, start_server
from support.twins import TOLERANCE, node_texts, open_jobs, render_twins, settle, wait_for

DEFAULTS = {"backend": "auto", "mode": "background"}
SMALL = {"model": "wan", "size": 64}


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    """A server with no Kiln node but the switch, the jobs of a queue that was never idle, and eager's picture."""
    folder = tmp_path_factory.mktemp("defaults")
    with start_server(folder, folder / "cache", env={"KILN_TURN_AFTER_S": "1"}) as server:
        graph = workflow(**SMALL, steps=3)
        eager = server.render(graph).latent
        assert server.status()["calls"] == {"compiled": 0, "eager": 0}
        server.post("/kiln/apply/everywhere")
        # Its steps sleep, which keeps the queue busy and leaves the processor to the worker.
        graph = workflow(**SMALL, steps=2, after=[patch("dear_first_steps", 0.5)])
        prompts = [server.queue(graph)]
        while not (jobs := server.status()["jobs"]) or any(map(is_needed_and_open, jobs)):
            prompts.append(server.queue(graph))
            server.wait(prompts[-2]).checked()
        server.wait(prompts[-1]).checked()
        settle(server)
        yield server, jobs, eager


def is_needed_and_open(job):
    return job["backend"] == "inductor" and job["state"] in ("queued", "running")


def compiled_share_of(server, graph):
    before = server.status()
    result = server.render(graph).checked()
    return result, compiled_share(server.status(), before)


def test_a_queue_that_is_never_idle_ends_up_compiled_with_no_work_done_twice(warmed):
    jobs = warmed[1]
    assert {(job["backend"], job["state"]) for job in jobs} == {("inductor", "done")}
    # On a card each has a trial too. Wan has three kinds of block.
    assert 3 <= Counter(job["recipe"] for job in jobs)["wrapper"] <= 4
    assert len(jobs) <= 8 and "timing" not in {job["recipe"] for job in jobs}


@pytest.mark.parametrize(
    "change", [{"size": (96, 80)}, {"tokens": 21}, {"batch": 2}, {"cfg": 1.0}, {"frames": 9}], ids=str
)
def test_after_one_warm_up_every_change_runs_compiled_and_a_node_can_opt_out(warmed, change):
    server, settings = warmed[0], {**SMALL, "steps": 1, **change}
    result, share = compiled_share_of(server, workflow(**settings))
    assert share == 1, server.get("/kiln/models")["report"]
    before = server.status()["calls"]
    expected = server.render(workflow(**settings, kiln={"mode": "off"})).latent
    assert server.status()["calls"] == before
    assert 0 < relative_error(result.latent, expected) < TOLERANCE


def test_dear_first_steps_do_not_make_it_give_up(warmed):
    server = warmed[0]
    graph = workflow(**SMALL, steps=6, kiln=DEFAULTS, after=[patch("dear_first_steps", 0.5)], report=True)
    result, share = compiled_share_of(server, graph)
    assert share > 0.6
    assert "real steps were slower" not in result.history["outputs"]["report"]["text"][0]


def test_the_switch_reaches_controlnets_upscalers_and_encoders_and_the_report_lists_each(warmed):
    settle(server := warmed[0])
    graph = workflow("sd15", size=32, steps=1, controlnet=1.0, report=True)
    upscaler, encoder = (add_node(graph, name, "HarnessNetwork", name=name) for name in ("compact", "clip"))
    graph["controlled"]["inputs"]["image"] = add_node(
        graph, "upscale", "ImageUpscaleWithModel", upscale_model=upscaler, image=["hint", 0]
    )
    encoded = add_node(graph, "encode", "CLIPTextEncode", clip=encoder, text="a vase")
    graph["main_latent"]["inputs"]["after"] = add_node(graph, "encoded", "HarnessAsLatent", value=encoded)
    twins = render_twins(server, graph=graph)
    overview = twins.report.partition("\n\n")[0]
    for title in ("Model UNetModel", "ControlNet ControlNet", "Upscaler SRVGGNetCompact"):
        assert re.search(rf"{title}: [\d.e-]+ s, left alone. .*being built", overview), overview
    assert re.search(r"Text encoder \w+: [\d.e-]+ s, left alone. .*repay a build", overview), overview
    assert "SRVGGNetCompact" in {job["region"] for job in twins.jobs}

    for job in open_jobs(server):
        server.post(f"/kiln/jobs/{job['id']}/cancel")
    ended = re.compile(r"Upscaler SRVGGNetCompact: .*(was cancelled|has ended since)")
    wait_for(lambda: any(map(ended.search, node_texts(server))), timeout=30)


def test_the_switch_changes_no_prompt_reaches_the_vae_and_is_remembered(warmed):
    server, _, eager = warmed
    graph = vae_workflow("sd15", "VAEDecode")
    history = server.render(graph).checked().history
    assert {name: node["inputs"] for name, node in history["prompt"][2].items()} == {
        name: node["inputs"] for name, node in graph.items()
    }
    card = server.get("/kiln/models")["models"][0]
    assert card["title"].startswith("Autoencod") and card["open_jobs"] > 0

    home = server.folder / "user" / "__kiln"
    settings = load_settings(home, {})
    assert not ApplySwitch(settings, home).is_locked and settings.applies_everywhere
    settings = load_settings(home, {"KILN_APPLY": "Nodes"})
    assert ApplySwitch(settings, home).is_locked and not settings.applies_everywhere

    server.post("/kiln/apply/nodes")
    assert not [job for job in open_jobs(server) if job["state"] == "queued"]
    result, share = compiled_share_of(server, workflow(**SMALL, steps=3))
    assert share == 0 and np.array_equal(result.latent, eager)


@pytest.mark.slow
def test_a_cancelled_build_ends_at_once_and_the_next_run_asks_again(cold, tmp_path):
    cache = copy_cache(cold[0], tmp_path / "cache", without=["SpatialTransformer", "ResBlock"])
    with start_server(tmp_path, cache) as server:
        render_twins(server, kiln={"mode": "background"}, steps=1)
        last = wait_for(lambda: [job for job in open_jobs(server) if job["state"] == "queued"])[-1]
        server.post(f"/kiln/jobs/{last['id']}/cancel")
        assert [job["state"] for job in server.status()["jobs"] if job["id"] == last["id"]] == ["cancelled"]
        render_twins(server, steps=1).assert_right_and_compiled(0.99)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "first_cfg", "changes"),
    [
        ("sd15-two-levels", 7.0, [{"size": (136, 200)}, {"tokens": 154}, {"batch": 2}, {"cfg": 1.0}]),
        ("flux", 1.0, [{"size": (96, 208)}, {"tokens": 48}, {"batch": 2}, {"cfg": 3.0}]),
        ("wan", 1.0, [{"cfg": 3.0}, {"batch": 3, "frames": 9}]),
    ],
    ids=["sd15", "flux", "wan"],
)
def test_an_evenings_changes_need_no_build(tmp_path, model, first_cfg, changes):
    with start_server(tmp_path, tmp_path / "cache") as server:
        render_twins(server, model, kiln={"backend": "auto"}, steps=1, cfg=first_cfg)
        wait_for(lambda: not any(map(is_needed_and_open, server.status()["jobs"])))
        server.post("/kiln/models/cancel?id=/kiln")
        settle(server)
        for change in changes:
            twins = render_twins(server, model, kiln=DEFAULTS, steps=1, **change).assert_right_and_compiled(0.999)
            assert not [job for job in twins.jobs if job["backend"] == "inductor"]
