"""What `kiln build` makes on a CPU serves a card, with ComfyUI's default flags."""

import pytest

from cli.installs import Install
from harness import ComfyServer, workflow
from support.twins import render_twins


@pytest.mark.slow
def test_a_card_only_tries_what_was_built_for_it(mock_card, tmp_path):
    install = Install(tmp_path / "builder")
    graph = workflow("sd15", size=64, steps=1, kiln={"backend": "auto"})
    code, _, progress = install.render("build", graph, "--target", "sm_89", "--backend", "inductor")
    assert code == 0, progress
    # The mock can work out the values only of kernels that were compiled on it.
    with ComfyServer(
        tmp_path / "server", card=mock_card(values=False), env={"KILN_CACHE_DIR": install.cache}
    ) as server:
        twins = render_twins(server, size=64, steps=1)
    assert twins.compiled > 0 == twins.eager, twins.report
    assert {job["recipe"] for job in twins.jobs} == {"trial"}
