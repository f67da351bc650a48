"""Artifacts that go wrong after they were built and trusted."""

import numpy as np
import pytest

from harness import ServerError, relative_error, workflow
from support.injection import copy_cache, entries, tamper
from support.servers import patch, start_server, warnings
from support.twins import TOLERANCE, render_twins, twin_workflow, wait_for

BLOCK = "SpatialTransformer"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("artifacts")
    with start_server(folder, folder / "cache") as server:
        yield server, folder / "cache"


@pytest.fixture
def tampered(shared, cold):
    """Gives the server, after making the transformer block's artifact run this code."""
    server, cache = shared

    def with_fault(body):
        server.post("/kiln/retry")
        tamper(copy_cache(cold[0], cache), BLOCK, body)
        return server

    return with_fault


@pytest.mark.slow
def test_running_out_of_memory_with_a_controlnet_falls_back(tampered):
    server = tampered("if calls > 8: torch.empty(1 << 50)")
    plain = render_twins(server).assert_right_and_compiled()
    twins = render_twins(server, controlnet=1.0)
    assert relative_error(twins.eager_latent, plain.eager_latent) > 10 * TOLERANCE
    assert twins.error < TOLERANCE
    assert twins.compiled > 0
    assert [failure["kind"] for failure in twins.failures] == ["memory"]
    assert "smaller size" in warnings(server)[-1]

    stopped = render_twins(server, controlnet=1.0, kiln={"on_failure": "error"}, checked=False)
    assert "allocate memory" in stopped.result.error
    assert render_twins(server).error < TOLERANCE


@pytest.mark.parametrize("when", ["calls >= 6", "calls == 6"], ids=["for good", "once"])
def test_a_late_nan_redoes_the_step_with_its_controlnet(tampered, when):
    server = tampered(f"if {when}: outputs[0] = outputs[0] * nan")
    twins = render_twins(server, controlnet=1.0, steps=3)
    assert twins.error < TOLERANCE
    assert twins.compiled > 0
    assert twins.compiled + twins.eager == 3 * 9
    assert {failure["kind"] for failure in twins.failures} == {"mismatch"}
    blamed = {job["region"] for job in twins.jobs}
    assert BLOCK in blamed
    assert (blamed == {BLOCK}) == (when == "calls >= 6")
    assert render_twins(server).jobs == []


def test_a_late_nan_does_not_make_another_packs_wrapper_run_twice(tampered):
    server = tampered("if calls == 6: outputs[0] = outputs[0] * nan")
    plain = server.render(workflow("sd15", steps=3)).latent
    server.post("/test/runs")
    twins = render_twins(server, after=[patch("counts_steps")], steps=3)
    assert relative_error(twins.eager_latent, plain) > 10 * TOLERANCE
    assert twins.error < TOLERANCE
    assert twins.compiled > 0
    assert server.post("/test/runs") == {"main_sampler": 3, "plain_sampler": 3}
    # On a card, the rehearsal of a graph may be a job too.
    assert [(job["region"], job["failure"]["kind"]) for job in twins.jobs if job["failure"]] == [(BLOCK, "mismatch")]


def test_running_out_of_memory_in_the_comparison_falls_back(tampered):
    server = tampered("pass")
    server.post("/test/tight_memory")
    try:
        twins = render_twins(server)
    finally:
        server.post("/test/tight_memory")
    assert twins.error < TOLERANCE
    assert {failure["kind"] for failure in twins.failures} == {"memory"}
    render_twins(server).assert_right_and_compiled(0.99)


@pytest.mark.slow
def test_an_artifact_that_breaks_the_gpu_is_quarantined_and_the_next_start_says_so(warm_cache, tmp_path):
    """As on a card, the artifact's own call returns, and whatever runs next fails."""
    fault = "raise RuntimeError('CUDA error: an illegal memory access was encountered')"
    tamper(warm_cache, BLOCK, f"torch.Tensor.mean = torch.nn.Module.__call__ = lambda *_, **__: exec({fault!r})")
    with start_server(tmp_path, warm_cache) as server:
        assert "illegal memory access" in render_twins(server, checked=False).result.error
    with start_server(tmp_path, warm_cache) as server:
        assert [(job["region"], job["failure"]["kind"]) for job in server.status()["jobs"]] == [(BLOCK, "crash")]
        assert "quarantine" in warnings(server)[0]
        twins = render_twins(server)
    assert twins.error < TOLERANCE
    assert twins.compiled > 0 < twins.eager


def test_an_artifact_that_raises_is_rejected(tampered):
    twins = render_twins(tampered("if calls > 2: raise RuntimeError('lost its way')"))
    assert twins.error < TOLERANCE
    assert twins.compiled > 0
    assert "lost its way" in twins.failures[0]["message"]


def test_a_model_that_gives_nan_in_eager_too_costs_no_artifact(tampered):
    server = tampered("pass")
    twins = render_twins(server, after=[patch("always_nan")])
    assert np.isnan(twins.eager_latent).all()
    assert twins.jobs == []
    render_twins(server).assert_right_and_compiled()


def test_cancel_works_between_compiled_blocks(tampered, tmp_path):
    marker = tmp_path / "calls"
    server = tampered(f"open({str(marker)!r}, 'a').write('.'); __import__('time').sleep(calls > 1)")
    prompt = server.queue(twin_workflow())
    wait_for(lambda: marker.exists() and len(marker.read_text()) == 2)
    server.interrupt()
    assert server.wait(prompt).error == "interrupted"
    assert len(marker.read_text()) == 2
    assert not any(job["state"] == "failed" and "nterrupt" in str(job) for job in server.status()["jobs"])


@pytest.mark.slow
def test_only_a_death_inside_an_artifact_quarantines_it(warm_cache, tmp_path):
    inside, deadly = tmp_path / "inside", tmp_path / "deadly"
    body = (
        f"import ctypes, os, time; open({str(inside)!r}, 'w'); "
        f"ctypes.string_at(0) if os.path.exists({str(deadly)!r}) else time.sleep(600)"
    )
    tamper(warm_cache, BLOCK, body)
    with start_server(tmp_path, warm_cache) as server:
        server.queue(twin_workflow())
        wait_for(inside.exists)
        server.kill()

    deadly.touch()
    with start_server(tmp_path, warm_cache) as server:
        assert server.status()["jobs"] == []
        with pytest.raises(ServerError, match="exited"):
            server.render(twin_workflow())

    with start_server(tmp_path, warm_cache) as server:
        (job,) = server.status()["jobs"]
        assert (job["region"], job["failure"]["kind"]) == (BLOCK, "crash")
        twins = render_twins(server)
        assert twins.error < TOLERANCE
        assert twins.compiled > 0
        assert "quarantine" in twins.report
        assert "quarantine" in warnings(server)[0]


def test_a_damaged_artifact_is_a_miss_that_heals(shared, cold):
    server, cache = shared
    (entry,) = entries(copy_cache(cold[0], cache), BLOCK)
    for path in entry.path.iterdir():
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert render_twins(server).assert_right_and_compiled().compiles == 1
