"""What a model's node says while the real queue works through its builds."""

import pytest

from comfyui_kiln.runtime.builds.jobs import JobList
from comfyui_kiln.runtime.builds.queue import BuildQueue
from comfyui_kiln.runtime.builds.request import JobResult, Priority
from comfyui_kiln.runtime.dispatch.speed import StepSpeeds
from runtime.fakes import TURN_AFTER_S, Clock, Server, build

NODE = "workflow/2"


class Bench:
    def __init__(self):
        self.server = Server()
        self.queue = BuildQueue(JobList(), self.server, TURN_AFTER_S, Clock())

    def run(self, names, address=NODE, **fields):
        self.queue.board.begin_run(address, "Model")
        requests = [self.queue.submit(build(name, address=address, **fields)) for name in names]
        self.queue.board.end_run(address, "Uncompiled")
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


@pytest.mark.parametrize(
    ("eager_s", "sentence"),
    [
        (None, "Compiled: 2.1 s a step"),
        (3.8, "1.8× faster: 2.1 s a step, 3.8 s without Kiln"),
        (2.12, "No faster: 2.1 s a step, 2.1 s without Kiln"),
        (0.7, "3.0× slower: 2.1 s a step, 700 ms without Kiln"),
    ],
)
def test_the_speed_is_that_of_whole_steps_and_takes_one_eager_step(eager_s, sentence):
    speeds = StepSpeeds()
    for seconds in (2.1, 9.0, 2.0):
        assert not speeds.take_probe("kind")
        speeds.note_compiled("kind", seconds)
    assert speeds.take_probe("kind")
    if eager_s:
        speeds.note_eager("kind", eager_s)
        assert not speeds.take_probe("kind")
    assert speeds.sentence("kind") == sentence
