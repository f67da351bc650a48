"""Runs the examples as they ship, with the backend auto and builds in the background."""

import numpy as np
import pytest
from PIL import Image, ImageSequence

from harness import job_failures
from support.twins import render_twins, settle
from workflows.examples import NAMES, node_id, seeded

COMPARISON = "kiln_backend_comparison"

pytestmark = pytest.mark.slow


def pixels(server, result):
    (saved,) = (image for output in result.history["outputs"].values() for image in output.get("images", ()))
    with Image.open(server.output_path(saved)) as image:
        return np.stack([np.asarray(frame.convert("RGB"), dtype=float) for frame in ImageSequence.Iterator(image)])


@pytest.mark.parametrize("name", [name for name in NAMES if name != COMPARISON])
def test_the_second_run_is_compiled_and_gives_the_same_picture(server, name):
    graph = seeded(name)
    first = render_twins(server, graph=graph)
    settle(server)
    second = render_twins(server, graph=graph)

    report = second.result.history["outputs"][node_id(graph, "KilnReport")]["text"][0]
    assert first.eager > 0
    assert second.compiled > 0, report
    assert "compiled with" in report
    assert not job_failures({"jobs": [job for job in server.status()["jobs"] if job["backend"] == "inductor"]})
    expected, actual = pixels(server, first.result), pixels(server, second.result)
    assert expected.std() > 10
    # Of 255, with room for a lossy video format.
    assert np.abs(actual - expected).mean() < 2


def test_the_flux_example_needs_no_build_for_another_size(server):
    render_twins(server, graph=seeded("kiln_flux"))
    settle(server)
    other = render_twins(server, graph=seeded("kiln_flux", size=96))
    assert other.compiled > 0
    assert not other.jobs


def test_the_comparison_times_the_backends_and_draws_a_chart(server):
    graph = seeded(COMPARISON)
    run = render_twins(server, graph=graph)
    table = run.result.history["outputs"][node_id(graph, "KilnBenchmark")]["text"][0]
    assert run.compiled > 0
    assert {"eager", "inductor"} <= {line.strip("| ").split()[0] for line in table.splitlines() if "×" in line}
    assert pixels(server, run.result).std() > 0
