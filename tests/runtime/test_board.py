"""What a model's node says while the real queue works through its builds."""

import pytest

from comfyui_kiln.runtime.builds.jobs import JobList
from comfyui_kiln.runtime.builds.queue import BuildQueue
from comfyui_kiln.runtime.builds.request import JobResult, Priority
from runtime.fakes import TURN_AFTER_S, Clock, Server, build

NODE = "workflow/2"


class Bench:
    def __init__(self):
        self.server = Server()
        self.queue = BuildQueue(JobList(), self.server, TURN_AFTER_S, Clock())

    def run(self, names, address=NODE, **fields):
        self.queue.board.begin_run(address, "Model")
        requests = [self.queue.submit(build(name, address=address, **fields)) for name in names]
        self.queue.board.end_run(address, lambda: "Uncompiled")
        return requests

    def finish_one(self):
        request = self.queue.start_next()
        request.spent_s = 12
        self.queue.finish(request, JobResult(JobResult.Kind.DONE))

    def text(self, address=NODE):
        return next(card["text"] for card in self.queue.board.cards() if card["id"] == address)


@pytest.fixture
def bench():
    return Bench()


def test_the_count_only_rises_and_the_runs_result_stays(bench):
    bench.run("ABCDEFGH")
    bench.finish_one()
    bench.run("BCDEFGH")
    bench.finish_one()
    assert bench.server.texts[-1] == "Compiling, 3 of 8, about a minute left\nLast run: Uncompiled"
    for _ in range(6):
        bench.finish_one()
    assert bench.text() == "Uncompiled\nBuilt 8 of 8. The next run uses them."
    bench.run("")
    assert bench.text() == "Uncompiled"


def test_cancelled_builds_are_counted_and_a_spare_one_is_not(bench):
    for request in bench.run("ABCDEFGH")[1:]:
        bench.queue.cancel(request.job.id)
    bench.finish_one()
    assert "Built 1 of 8; 7 cancelled" in bench.text()
    bench.queue.cancel(bench.run("S", priority=Priority.SPARE)[0].job.id)
    assert bench.text() == "Uncompiled"


def test_cancel_all_stops_one_model_until_its_next_run(bench):
    bench.run("AB")
    (other,) = bench.run("C", address="other/2")
    assert (bench.queue.cancel_all(NODE), bench.queue.cancel_all("nobody")) == (2, None)
    assert bench.queue.submit(build("D", address=NODE)).ended.is_set()
    assert bench.queue.open_requests() == [other]
    assert not bench.run("D")[0].has_ended


def test_turning_the_switch_off_cancels_only_its_own_models_jobs(bench):
    (own,), (other,) = bench.run(["A"], "everywhere/UNetModel"), bench.run(["B"])
    bench.queue.cancel_under("everywhere/")
    assert (own.has_ended, other.has_ended) == (True, False)


def test_a_cancelled_build_does_not_count_as_done(bench):
    bench.queue.cancel(bench.run("ABC")[-1].job.id)
    assert bench.text().startswith("Compiling, 1 of 2\n")


def test_the_time_left_includes_other_models_builds(bench):
    bench.run("AB")
    bench.finish_one()
    bench.run("CDEFGHIJKLMNOP", address="everywhere/VAE")
    assert (
        "Compiling, 2 of 2, and 14 for other models, about 3 minutes left\nLast run: Uncompiled" in bench.server.texts
    )


def test_no_job_says_that_a_sampler_waits_once_none_does(bench):
    first, second = bench.run("AB")
    with bench.queue.holding_worker():
        assert bench.queue.start_next() is None and "a sampler is waiting" in second.job.waiting
    assert bench.queue.start_next() is first and second.job.waiting == ""


def test_comfyuis_cancel_ends_all_that_a_waiting_run_has_asked_for(bench):
    (full, draft), (other,) = bench.run(["full", "draft"]), bench.run("C", address="other/2")

    def press_cancel():
        raise KeyboardInterrupt

    bench.server.check_interrupt = press_cancel
    with pytest.raises(KeyboardInterrupt):
        bench.queue.wait(draft)
    assert full.has_ended and bench.queue.open_requests() == [other]
