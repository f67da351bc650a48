"""As far as TensorRT for RTX gets on the mock card: its engines are built and found, and its runtime sees no card."""

import numpy as np
import pytest

from cli.installs import Install
from comfyui_kiln.backends.tensorrt.packages import is_rtx
from harness import ComfyServer, workflow
from support.twins import render_twins, settle

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not is_rtx(), reason="needs TensorRT for RTX")]

WIDGETS = {"backend": "tensorrt", "mode": "background"}
NO_CARD = "could not load the engine"


def test_engines_are_built_beside_the_sampler_and_a_failed_trial_costs_no_picture(mock_card, tmp_path):
    with ComfyServer(tmp_path, card=mock_card()) as server:
        first = render_twins(server, "wan", kiln=WIDGETS)
        settle(server)
        jobs = server.status()["jobs"]
        later = render_twins(server, "wan", kiln=WIDGETS, seed=1)
    assert all(np.array_equal(twins.latent, twins.eager_latent) for twins in (first, later))
    assert ("WanAttentionBlock", "fused", "done") in {(job["region"], job["recipe"], job["state"]) for job in jobs}
    failed = [job for job in jobs if job["failure"]]
    assert failed and all(job["stage"] == "trial" and NO_CARD in job["failure"]["cause"] for job in failed)


def test_a_cache_for_a_fleet_takes_a_card_straight_to_the_trial(mock_card, tmp_path):
    install = Install(tmp_path / "builder")
    graph = workflow("wan", steps=1, kiln={"backend": "auto"})
    code, answer, progress = install.render("build", graph, "--target", "sm_89", "--backend", "tensorrt")
    assert (code, answer["errors"]) == (0, []) and "failed" not in progress, progress
    keys = [entry["key"] for entry in install.entries()]
    assert {(key["backend"], key["gpu"]) for key in keys} == {("tensorrt", "sm_89")}
    assert len(list(install.cache.rglob("*.engine"))) == len(keys) == answer["built"]
    with ComfyServer(tmp_path / "server", card=mock_card(), env={"KILN_CACHE_DIR": install.cache}) as server:
        twins = render_twins(server, "wan", kiln={"backend": "tensorrt"}, steps=1)
        log = server.log()
    assert ("WanAttentionBlock", "trial") in {(job["region"], job["recipe"]) for job in twins.jobs}
    assert "Kiln: built" not in log
