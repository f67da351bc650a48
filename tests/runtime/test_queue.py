"""The queue, driven by hand: `start_next` and `finish` stand for the worker."""

import threading
from dataclasses import replace

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from comfyui_kiln.runtime.builds.jobs import JobList
from comfyui_kiln.runtime.builds.kinds import TimingRequest, TrialRequest
from comfyui_kiln.runtime.builds.queue import RAM_PATIENCE_S, BuildQueue
from comfyui_kiln.runtime.builds.request import JobResult, Priority, State
from comfyui_kiln.runtime.builds.thread import BuildThread
from comfyui_kiln.runtime.failure import Failure
from runtime.fakes import LIMITS, TRIAL, TURN_AFTER_S, Clock, Server, build, entry

Kind = JobResult.Kind
FAILURE = Failure("timeout", "inductor", "Other", "compile", "it took too long")
ENDED = (State.DONE, State.FAILED, State.CANCELLED)
GB = 1 << 30
AUTOMATIC = replace(LIMITS, memory_is_automatic=True)


class Bench:
    def __init__(self):
        self.jobs, self.server, self.clock = JobList(), Server(), Clock()
        self.ram_cap = 64 * GB
        self.queue = BuildQueue(self.jobs, self.server, TURN_AFTER_S, self.clock, lambda: self.ram_cap)

    def succeed(self, request):
        built = request.entry if isinstance(request, TrialRequest) else None
        if request.compiles:
            built = entry(request.name, **({"trial": TRIAL} if request.attempts[0].is_without_card else {}))
        self.queue.finish(request, JobResult(Kind.DONE, built=built))

    def states(self):
        return [(job.recipe, job.state) for job in self.jobs.all()]


@pytest.fixture
def bench():
    return Bench()


def test_a_queued_build_that_is_cancelled_ends_at_once_and_can_be_asked_anew(bench):
    queue = bench.queue
    running, waiting = queue.submit(build("A")), queue.submit(build("B"))
    assert queue.start_next() is running
    assert queue.cancel(waiting.job.id)
    assert (waiting.state, waiting.job.state, waiting.ended.is_set()) == (State.CANCELLED, "cancelled", True)
    assert not queue.cancel(waiting.job.id)
    assert queue.submit(again := build("B")) is again


def test_a_running_build_that_is_cancelled_is_listed_until_its_worker_is_gone(bench):
    queue = bench.queue
    first = queue.submit(build())
    queue.start_next().job.state = "running"
    assert queue.cancel(first.job.id) and queue.must_stop(first)
    assert queue.submit(again := build()) is again
    assert first.job.state == "running"
    queue.finish(first, JobResult(Kind.INTERRUPTED))
    assert (first.state, first.job.state) == (State.CANCELLED, "cancelled")
    assert queue.start_next() is again


def test_a_waited_build_displaces_a_background_one_which_then_starts_again(bench):
    queue = bench.queue
    background = queue.submit(build("A"))
    queue.start_next()
    waited = queue.submit(build("B", priority=Priority.WAITED))
    assert queue.must_stop(background)
    queue.finish(background, JobResult(Kind.INTERRUPTED))
    assert queue.start_next() is waited
    bench.succeed(waited)
    assert queue.start_next() is background


def test_an_artifact_is_timed_once_though_the_build_and_a_later_run_both_ask(bench):
    queue, bench.server.idle = bench.queue, False
    request = queue.submit(build(wants_timing=True))
    bench.succeed(queue.start_next())
    queue.submit(TimingRequest.following(request, entry(request.name)))
    assert bench.states() == [("fast", "done"), ("timing", "queued")]


def test_a_spare_timing_never_holds_up_a_prompt(bench):
    queue, bench.server.idle = bench.queue, False
    timing = queue.submit(TimingRequest.following(build(priority=Priority.SPARE), entry("A")))
    bench.clock.now += 100 * TURN_AFTER_S
    assert (queue.take_turn(), queue.start_next()) == ([], None)
    bench.server.idle = True
    assert queue.start_next() is timing


def test_a_timing_turn_waits_for_the_running_build_and_goes_before_the_next(bench):
    queue, bench.server.idle = bench.queue, False
    timing = queue.submit(TimingRequest.following(build(), entry("A")))
    running, later = queue.submit(build("B")), queue.submit(build("C"))
    assert queue.start_next() is running
    bench.clock.now += TURN_AFTER_S
    assert queue.take_turn() == []
    assert not queue.must_stop(running)
    bench.succeed(running)
    assert queue.start_next() is None

    assert queue.take_turn() == [timing]
    queue.promote(timing)
    bench.succeed(queue.start_next())
    assert queue.start_next() is later


def test_no_build_is_thrown_away_for_a_timing_that_a_sampler_waits_for(bench):
    running = bench.queue.submit(build("B"))
    bench.queue.start_next()
    bench.queue.promote(bench.queue.submit(TimingRequest.following(build(), entry("A"))))
    assert not bench.queue.must_stop(running)


@pytest.mark.parametrize("fits", [True, False])
def test_another_batch_is_built_only_if_the_first_artifact_does_not_take_it(bench, fits):
    first = bench.queue.submit(build(guesses=[build("Other batch", is_served_by=lambda _: fits)]))
    assert bench.queue.open_requests() == [first]
    bench.succeed(bench.queue.start_next())
    assert [each.priority for each in bench.queue.open_requests()] == [Priority.SPARE] * (not fits)


def test_a_dropped_build_says_why(bench):
    request = bench.queue.submit(build())
    bench.queue.finish(bench.queue.start_next(), JobResult(Kind.DROPPED, FAILURE))
    assert (request.state, request.job.state) == (State.FAILED, "dropped")
    assert "Other" in request.job.reason and FAILURE.cause in request.job.reason


def test_a_build_that_another_server_has_lets_others_pass(bench):
    queue = bench.queue
    blocked, other = queue.submit(build("A", priority=Priority.WAITED)), queue.submit(build("B"))
    queue.finish(queue.start_next(), JobResult(Kind.BLOCKED))
    assert queue.start_next() is other
    assert not queue.must_stop(other)
    bench.succeed(other)
    bench.clock.now += 1
    assert queue.start_next() is blocked


def gpu_build(name="Block", **fields):
    return build(name, device="cuda:0", without_card=True, **fields)


def test_a_gpu_build_runs_beside_the_sampler_and_only_its_trial_waits_for_the_card(bench):
    queue, bench.server.idle, bench.server.free_bytes = bench.queue, False, 0
    request = queue.submit(gpu_build(wants_timing=True))
    assert queue.start_next() is request and not queue.must_stop(request)
    queue.before_sampling(may_unload=True)
    bench.succeed(request)
    trial = request.sequel
    assert queue.start_next() is None and trial.job.waiting == "the sampler has the GPU"

    bench.server.idle = True
    bench.clock.now += 100 * TURN_AFTER_S
    assert queue.start_next() is None and trial.job.waiting == "too little VRAM is free"
    bench.server.free_bytes = GB
    assert queue.start_next() is trial
    bench.server.idle = False
    assert queue.must_stop(trial)
    bench.succeed(trial)
    assert bench.states() == [("fast", "done"), ("trial", "done"), ("timing", "queued")]
    assert (trial.sequel.device_bytes, bench.server.unloads) == (3.5 * GB, [])


@pytest.mark.parametrize(("free_bytes", "unloads"), [(4 * GB, []), (2 * GB, [3.5 * GB] * 2)])
def test_one_turn_serves_all_trials_and_their_timings_and_frees_only_what_they_lack(bench, free_bytes, unloads):
    queue, bench.server.idle, bench.server.free_bytes = bench.queue, False, free_bytes
    for name in "AB":
        bench.clock.now += TURN_AFTER_S
        queue.submit(gpu_build(name, wants_timing=True))
        bench.succeed(queue.start_next())
    # The waiting sampler drives the worker.
    bench.server.check_interrupt = lambda: (request := queue.start_next()) and bench.succeed(request)
    queue.before_sampling(may_unload=True)
    assert queue.open_requests() == []
    assert bench.states().count(("timing", "done")) == 2
    assert bench.server.unloads == unloads


def test_trials_gather_so_that_one_worker_on_the_card_serves_them(bench):
    for name in "ABC":
        bench.queue.submit(gpu_build(name))
    order = []
    while request := bench.queue.start_next():
        order.append(request.call["region"] + "?" * (not request.compiles))
        bench.succeed(request)
        bench.clock.now += TURN_AFTER_S * 0.6
    assert order == ["A", "B", "A?", "B?", "C", "C?"]


def test_a_build_that_falls_back_to_the_card_waits_for_it(bench):
    queue, bench.server.idle = bench.queue, False
    request = queue.submit(gpu_build())
    queue.start_next().attempts[0] = request.attempts[0].on_card()
    queue.finish(request, JobResult(Kind.FAILED, FAILURE, falls_back=True))
    assert (queue.start_next(), request.job.waiting, request.failure) == (None, "the sampler has the GPU", None)
    bench.server.idle = True
    bench.succeed(queue.start_next())
    assert bench.states() == [("fast", "failed"), ("fast", "done")]


def test_a_job_waits_for_the_ram_that_it_needs_and_says_so(bench):
    queue, bench.ram_cap = bench.queue, GB
    request = queue.submit(gpu_build(limits=AUTOMATIC))
    assert queue.start_next() is None
    assert "too little RAM is free for a worker of 1.5 GB" in bench.server.texts[-1]
    bench.ram_cap = 1.6 * GB
    bench.succeed(queue.start_next())

    bench.clock.now += TURN_AFTER_S
    assert (queue.start_next(), queue.take_turn()) == (None, [])
    bench.clock.now += RAM_PATIENCE_S
    assert queue.start_next() is request.sequel


class Runner:
    def __init__(self):
        self.workers = 0

    def leave_device(self):
        pass

    def run(self, request, must_stop):
        self.workers = 1
        return JobResult(Kind.DONE)

    def book_error(self, request, error):
        request.attempts = []
        return JobResult(Kind.FAILED, FAILURE)

    def stop_worker(self):
        self.workers = 0


@pytest.mark.parametrize(
    "places",
    [
        "runner.run",
        "runner.run runner.book_error",
        "runner.stop_worker",
        "server.is_idle",
        "server.show_on_node",
        "queue.finish",
    ],
)
def test_the_queue_survives_an_exception_anywhere(bench, monkeypatch, places):
    bench.runner = Runner()
    thread, raised = BuildThread(bench.queue, bench.runner), threading.Event()

    def stumble(*_):
        raised.set()
        raise RuntimeError("stumbled")

    with monkeypatch.context() as patch:
        for owner, name in (place.split(".") for place in places.split()):
            patch.setattr(getattr(bench, owner), name, stumble)
        assert bench.queue.submit(build("A")).ended.wait(30)
        assert raised.wait(30)
    request = build("B")
    # The thread may still be clearing up after the exception, and then cancels this one too.
    while bench.queue.submit(request).ended.wait(30) and request.state is State.CANCELLED:
        request = build("B")
    assert request.state is State.DONE
    thread.close()
    assert not any(job.is_open for job in bench.jobs.all())


def test_the_doctor_has_the_only_worker(bench):
    runner = Runner()
    thread = BuildThread(bench.queue, runner)
    with bench.queue.holding_worker():
        bench.queue.wait(bench.queue.submit(build("A")))
        assert runner.workers == 1
        with thread.standing_still():
            request = bench.queue.submit(build("B", priority=Priority.WAITED))
            assert not request.ended.wait(0.3)
            assert runner.workers == 0
        assert request.ended.wait(30)
    thread.close()
    assert runner.workers == 0


@seed(13)
class Scheduling(RuleBasedStateMachine):
    """In any order of submits, cancels, failures and prompts, every request ends and no sampler waits for ever."""

    def __init__(self):
        super().__init__()
        self.bench, self.requests, self.hold = Bench(), set(), None
        self.queue = self.bench.queue

    @rule(
        name=st.sampled_from("ABC"),
        place=st.sampled_from([{}, {"device": "cuda:0"}, {"device": "cuda:0", "without_card": True}]),
        priority=st.sampled_from(Priority),
        wants_timing=st.booleans(),
    )
    def submit(self, name, place, priority, wants_timing):
        placed = self.queue.submit(build(name, **place, limits=AUTOMATIC, priority=priority, wants_timing=wants_timing))
        assert placed.state not in (*ENDED, State.CANCELLING)

    @precondition(lambda self: self.bench.jobs.all())
    @rule(data=st.data())
    def cancel(self, data):
        job = data.draw(st.sampled_from(self.bench.jobs.all()))
        was_open, is_running = job.is_open, self.queue.running is not None and self.queue.running.job is job
        assert self.queue.cancel(job.id) == was_open
        assert is_running or not job.is_open

    @rule(
        idle=st.booleans(), has_room=st.booleans(), has_ram=st.booleans(), seconds=st.sampled_from([0, 1, TURN_AFTER_S])
    )
    def change_the_server(self, idle, has_room, has_ram, seconds):
        self.bench.server.idle, self.bench.server.free_bytes = idle, has_room << 40
        self.bench.ram_cap = has_ram << 40
        self.bench.clock.now += seconds

    @rule()
    def start_a_sampler(self):
        self.bench.server.idle = False
        for request in self.queue.take_turn():
            self.queue.promote(request)

    @rule()
    def hold_or_let_go(self):
        hold, self.hold = self.hold, None if self.hold else self.queue.holding_worker()
        hold.__exit__(None, None, None) if hold else self.hold.__enter__()

    @precondition(lambda self: self.queue.running is None)
    @rule()
    def start_a_job(self):
        request = self.queue.start_next()
        if request and request.uses_device_memory and not request.is_waited:
            assert self.bench.server.idle and self.bench.server.free_bytes

    @precondition(lambda self: self.queue.running is not None and self.queue.running.compiles)
    @rule()
    def fall_back_to_the_card(self):
        request = self.queue.running
        request.attempts[0] = request.attempts[0].on_card()
        self.queue.finish(request, JobResult(Kind.FAILED, FAILURE, falls_back=True))

    @precondition(lambda self: self.queue.running is not None)
    @rule(kind=st.sampled_from(Kind))
    def end_a_job(self, kind):
        request = self.queue.running
        if kind is Kind.DONE:
            return self.bench.succeed(request)
        if kind is Kind.FAILED and request.compiles:
            request.attempts = request.attempts[1:]
        return self.queue.finish(request, JobResult(kind, FAILURE if kind in (Kind.FAILED, Kind.DROPPED) else None))

    @rule()
    def a_waiting_sampler_is_served_though_nothing_else_changes(self):
        self.work_off(lambda request: request.is_waited)

    @invariant()
    def what_is_listed_as_open_is_what_has_not_ended(self):
        self.requests |= set(self.queue.open_requests())
        unended = [request for request in self.requests if request.state not in ENDED]
        assert all(request.ended.is_set() == (request.state in ENDED) for request in self.requests)
        assert {job.id for job in self.bench.jobs.all() if job.is_open} == {request.job.id for request in unended}
        at_work = [request for request in unended if request.state in (State.RUNNING, State.CANCELLING)]
        assert at_work == [self.queue.running] * (self.queue.running is not None)

    def teardown(self):
        """All that is needed ends even on a server that is never idle and has no memory to spare."""
        if self.hold:
            self.hold_or_let_go()
        self.change_the_server(False, False, False, RAM_PATIENCE_S)
        self.work_off(lambda request: request.priority is not Priority.SPARE, between_jobs=self.start_a_sampler)
        self.change_the_server(True, True, True, 0)
        self.work_off(lambda request: True)
        assert not any(job.is_open for job in self.bench.jobs.all())

    def work_off(self, is_meant, between_jobs=lambda: None):
        for _ in range(60):
            self.requests |= set(self.queue.open_requests())
            if not any(is_meant(request) and not request.ended.is_set() for request in self.requests):
                return
            self.bench.clock.now += TURN_AFTER_S
            between_jobs()
            if request := self.queue.running or self.queue.start_next():
                self.end_a_job(Kind.INTERRUPTED if self.queue.must_stop(request) else Kind.DONE)
        raise AssertionError("a request never ends")


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=200, stateful_step_count=30, deadline=None, database=None)
