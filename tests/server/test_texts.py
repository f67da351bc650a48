"""What the node, the panel and the report say is true when it is read."""

import getpass
import os
from pathlib import Path

import pytest

from harness import add_node, workflow
from support.injection import copy_cache
from support.servers import start_server
from support.twins import open_jobs, settle, wait_for

UNDER_WAY = "it is being built in the background"
BLOCK = "SpatialTransformer"


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    with start_server(folder, folder / "cache") as started:
        yield started


@pytest.fixture
def lacking(own_server, cold):
    """A server whose cache lacks one block."""
    copy_cache(cold[0], own_server.folder / "cache", without=[BLOCK])
    yield own_server
    own_server.post("/harness/release_worker")
    settle(own_server)
    own_server.post("/kiln/retry")


def in_background(options=None, **widgets):
    options = {"shapes": "static", **(options or {})}
    return workflow("sd15", steps=1, kiln={"mode": "background", **widgets}, options=options, report=True)


def texts(server):
    """The compile node's, the report node's, the panel's card and the panel's report."""
    on_nodes, panel = dict(server.get("/kiln/texts")), server.get("/kiln/models")
    return on_nodes["/kiln"], on_nodes["/report"], panel["models"][0]["text"], panel["report"]


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        pytest.param({}, "has ended since", marks=pytest.mark.slow),
        ({"memory_gb": 0.1}, "Raise memory_gb"),
        ({}, "its build was cancelled"),
    ],
    ids=["done", "failed", "cancelled"],
)
def test_the_end_of_a_build_reaches_every_text(lacking, options, ending):
    lacking.post("/harness/keep_worker")
    lacking.render(in_background(options)).checked()
    assert all(UNDER_WAY in text for text in texts(lacking))
    if "cancelled" in ending:
        lacking.post(f"/kiln/jobs/{open_jobs(lacking)[0]['id']}/cancel")
    lacking.post("/harness/release_worker")
    settle(lacking)
    for text in texts(lacking):
        assert ending in text and UNDER_WAY not in text


def test_a_failure_in_the_background_ends_the_very_next_strict_prompt(lacking):
    graph = in_background({"memory_gb": 0.1}, backend="auto", on_failure="error")
    lacking.render(graph).checked()
    settle(lacking)
    assert {job["backend"] for job in lacking.status()["jobs"] if job["failure"]} == {"inductor", "iree"}
    assert "(memory)" in lacking.render(graph).error


def test_a_card_names_the_file_and_the_diagnostics_name_nothing_private(lacking):
    titles = []
    for seed in (0, 1):
        graph = in_background({"memory_gb": 0.1})
        graph["loader"] = workflow("sd15", checkpoint_seed=seed)["loader"]
        lacking.render(graph).checked()
        titles.append(lacking.get("/kiln/models")["models"][0]["title"])
        assert titles[-1] == f"UNetModel, {graph['loader']['inputs']['unet_name']}, node kiln"
    settle(lacking)

    text = lacking.get("/kiln/diagnostics")["text"]
    assert all(words in text for words in ("comfyui", "region calls ran compiled", "(memory)", "Reproducer: <cache>"))
    assert not [word for word in (str(Path.home()) + os.sep, str(lacking.folder), getpass.getuser()) if word in text]
    assert lacking.get("/kiln/models")["balance"]["spent_s"] > 0


@pytest.mark.slow
def test_cancel_all_ends_a_benchmarks_builds(lacking):
    graph = {name: node for name, node in workflow("sd15").items() if name in ("loader", "positive", "empty")}
    add_node(graph, "benchmark", "KilnBenchmark", model=["loader", 0], positive=["positive", 0], latent=["empty", 0])
    prompt = lacking.queue(graph)
    wait_for(lambda: open_jobs(lacking))
    earlier = len(lacking.status()["jobs"])
    lacking.post("/kiln/models/cancel?id=/benchmark")
    table = lacking.wait(prompt).checked().history["outputs"]["benchmark"]["text"][0]
    assert "iree was not timed: the builds were cancelled" in table
    assert len(lacking.status()["jobs"]) == earlier
