"""Blocks whose classes another pack defines."""

import pytest

from harness import relative_error
from support.twins import render_twins


def render(server, kind=None, gain=1.0):
    added = [("AddMotion", {"kind": kind, "gain": gain})] if kind else []
    return render_twins(server, "wan", size=64, before=added)


def test_they_compile_without_the_packs_start_up_code(server):
    plain, moved, stronger = render(server), render(server, "Motion"), render(server, "Motion", 3.0)
    assert relative_error(moved.eager_latent, plain.eager_latent) > 0.02
    assert relative_error(stronger.eager_latent, moved.eager_latent) > 0.02
    for twins in (moved, stronger):
        twins.assert_right_and_compiled(0.999)
        assert any(line.startswith("Motion") and "compiled with" in line for line in twins.report.splitlines())


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("ReadsItsPack", "the variable TUNING of its pack (motion.pack)"), ("KeepsAList", "keeps state")],
)
def test_one_with_state_runs_its_own_code(server, kind, reason):
    twins = render(server, kind, 3.0)
    assert relative_error(twins.eager_latent, render(server).eager_latent) > 0.02
    twins.assert_right_and_compiled(0.5)
    assert reason in twins.report


def test_one_whose_file_needs_the_server_is_declined_once_and_its_layers_compile(server):
    added = [("AddMotion", {"kind": "BesideRoutes", "gain": 3.0})]
    first, second = (render_twins(server, "wan", size=size, before=added) for size in (64, 96))
    assert relative_error(first.eager_latent, render(server).eager_latent) > 0.02
    for twins in (first, second):
        twins.assert_right_and_compiled(0.5)
        assert "with_server.py, which cannot be imported outside the server (motion.pack)" in twins.report
        assert any(line.startswith("Linear") and "compiled with" in line for line in twins.report.splitlines())
    assert [job["region"] for job in first.jobs + second.jobs].count("BesideRoutes") == 1
