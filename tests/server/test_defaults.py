"""What users get without touching a widget: `auto`, in the background, on a queue that keeps running."""

from collections import Counter

from comfyui_kiln.runtime.artifacts.cache import Cache
from comfyui_kiln.runtime.artifacts.history import History
from comfyui_kiln.runtime.settings import Settings
from support.injection import copy_cache, entries
from support.servers import patch, start_server
from support.twins import TOLERANCE, open_jobs, render_twins, twin_workflow, wait_for

DEFAULTS = {"backend": "auto", "mode": "background"}
# A recipe that IREE does not have, so that it builds nothing. test_backends.py has the choice between backends.
ONLY_INDUCTOR = {"KILN_RECIPE": '{"iree": "none"}'}


def test_a_queue_that_is_never_idle_ends_up_compiled_with_no_work_done_twice(cold, tmp_path):
    cache = copy_cache(cold[0], tmp_path / "cache", without=["SpatialTransformer"])
    settings = {"kiln": DEFAULTS, "steps": 6, "after": [patch("dear_first_steps", 0.5)]}
    with start_server(tmp_path, cache, env={**ONLY_INDUCTOR, "KILN_TURN_AFTER_S": "1"}) as server:
        graph = twin_workflow(plain_branch=False, **settings)
        prompts = [server.queue(graph)]
        while not server.status()["jobs"] or open_jobs(server):
            prompts.append(server.queue(graph))
            server.wait(prompts[-2]).checked()
        server.wait(prompts[-1]).checked()
        jobs = server.status()["jobs"]
        assert {job["state"] for job in jobs} == {"done"}
        assert Counter(job["recipe"] for job in jobs) == {"wrapper": 1, "timing": len(entries(cache))}

        # Which is faster is the machine's business, so the timings are set here.
        history = History(Cache(Settings(), cache, tmp_path))
        for entry in entries(cache):
            history.note_speedup(entry, 2.0)
        twins = render_twins(server, **settings)
    assert twins.error < TOLERANCE
    assert twins.share > 0.6, twins.report
    assert "real steps were slower" not in twins.report


def test_a_cancelled_build_ends_at_once_and_the_next_run_asks_again(cold, tmp_path):
    cache = copy_cache(cold[0], tmp_path / "cache", without=["SpatialTransformer", "ResBlock"])
    with start_server(tmp_path, cache) as server:
        render_twins(server, kiln={"mode": "background"}, steps=1)
        last = wait_for(lambda: [job for job in open_jobs(server) if job["state"] == "queued"])[-1]
        server.post(f"/kiln/jobs/{last['id']}/cancel")
        assert [job["state"] for job in server.status()["jobs"] if job["id"] == last["id"]] == ["cancelled"]
        render_twins(server, steps=1).assert_right_and_compiled(0.99)
