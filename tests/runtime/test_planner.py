"""The planner with the real queue, runner and cache. Only the worker and the backends' own halves are fakes."""

import gc
import types
import weakref

import pytest
import torch
from torch import nn

from comfyui_kiln import backends
from comfyui_kiln.runtime import host
from comfyui_kiln.runtime.artifacts.cache import Cache
from comfyui_kiln.runtime.artifacts.history import History
from comfyui_kiln.runtime.artifacts.library import Library
from comfyui_kiln.runtime.blocks.block import Block
from comfyui_kiln.runtime.blocks.call import Call
from comfyui_kiln.runtime.builds import runner
from comfyui_kiln.runtime.builds.circuit_breaker import CircuitBreaker
from comfyui_kiln.runtime.builds.failure_log import FailureLog
from comfyui_kiln.runtime.builds.jobs import JobList
from comfyui_kiln.runtime.builds.kinds import Rehearsal, RehearsalRequest
from comfyui_kiln.runtime.builds.progress import standing
from comfyui_kiln.runtime.builds.queue import BuildQueue
from comfyui_kiln.runtime.builds.retry import Retry
from comfyui_kiln.runtime.builds.worker_process import Answer
from comfyui_kiln.runtime.options import NodeOptions, Options
from comfyui_kiln.runtime.planning import drafts
from comfyui_kiln.runtime.planning.candidate import Records
from comfyui_kiln.runtime.planning.plan import Compiled, Descend, Eager, Wait
from comfyui_kiln.runtime.planning.planner import Planner
from comfyui_kiln.runtime.settings import Settings
from comfyui_kiln.runtime.tuning.rivals import try_rivals
from runtime.fakes import TURN_AFTER_S, Clock, Server

GUARDS = {"presence": [], "values": [], "keys": [], "code": [], "sizes": [], "attributes": []}
WAIT = {"mode": "wait"}


def fake_backend(name):
    return types.SimpleNamespace(
        recipes=lambda *_: [backends.Recipe("only", calls_back=name == "inductor", replayable=True)],
        draft=lambda _: backends.Recipe("draft") if name == "inductor" else None,
        probe=lambda *_: [],
        toolchain=lambda *_: "",
        key_parts=lambda *_: {"hardware": "any"},
        load=lambda *_: print,
        release_memory=lambda: None,
    )


def _kind(task):
    if task.get("recipe") == "draft":
        return "draft"
    return "rehearsal" if "tape" in task else "timing" if "handle" in task else "build"


class Bench:
    rehearsal_fails_with = None
    alive, pid, low_priority, idle_bytes, setup = True, 1, False, 0, {"arguments": {}}

    def __init__(self, folder):
        self.folder, self.settings, self.tasks, self.clock = folder, Settings(), [], Clock()
        self.fails, self.records, self.speedups = {}, {}, {"inductor": 2.0, "iree": 1.5}
        """By class or kind of task, a failure and its stage. By backend, what replaces a record, and its speed."""
        self.jobs, self.cache, breaker = JobList(), Cache(self.settings, folder / "cache", folder), CircuitBreaker()
        self.library, self.history = Library(self.cache, folder, self.clock), History(self.cache)
        failures = FailureLog(self.jobs, folder / "cache", folder)
        self._records = Records(self.library, self.history, breaker, failures)
        self.retry = Retry(self.history, breaker, failures, lambda: None)
        self.queue = BuildQueue(self.jobs, Server(), TURN_AFTER_S, self.clock)
        self._runner = runner.JobRunner(self.cache, self.library, self.history, breaker, failures, folder)

    def run(self, task, *_, **__):
        """As the worker."""
        self.tasks.append((task.get("backend"), kind := _kind(task)))
        if kind == "rehearsal":
            return Answer(self.folder / "job", kind, kind=self.rehearsal_fails_with, cause="it went wrong")
        (self.folder / "job" / "artifact").mkdir(parents=True, exist_ok=True)
        if failure := self.fails.get(task["request"]["region"]) or self.fails.get(kind):
            return Answer(self.folder / "job", failure[1], kind=failure[0], cause="it went wrong")
        if "handle" in task:
            return Answer(self.folder / "job", "timing", {"eager_s": self.speedups[task["backend"]], "compiled_s": 1})
        record = self.records.get(task["backend"], {"recipe": task["recipe"], "handle": {}})
        return Answer(self.folder / "job", "trial", {"guards": GUARDS, **record})

    def close(self):
        pass

    def work(self, until=lambda: False):
        while not until() and (request := self.queue.start_next()):
            self.queue.finish(request, self._runner.run(request, lambda: False))

    def planner(self, cls=nn.SiLU, size=4, **widgets):
        """That of a new run."""
        planner = Planner(NodeOptions(**{"backend": "inductor", **widgets}), self.settings, self._records, self.queue)
        call = Call(cls, (torch.ones(1, size, 8),), {})
        return planner.for_call(cls, "1 of 1", Block(cls(), call.dtype, call.device), call)

    def plan(self, *block, **widgets):
        planner = self.planner(*block, **widgets)
        for _ in range(4):
            if not isinstance(plan := planner.plan(), Wait):
                return plan
            self.work(until=plan.request.ended.is_set)
        raise AssertionError("the sampler waits again and again")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    monkeypatch.setattr(backends, "backend", fake_backend)
    monkeypatch.setattr(runner, "WorkerProcess", lambda *_, **__: bench)
    yield bench
    bench.library.close()


def test_a_background_run_is_eager_until_its_build_is_done(bench):
    assert bench.plan() == bench.plan() == Eager("it is being built in the background")
    bench.work()
    assert isinstance(bench.plan(), Compiled)
    assert bench.tasks == [("inductor", "build")]


def test_auto_builds_once_and_uses_that_until_a_rival_is_asked_for_and_wins(bench):
    bench.speedups["iree"] = 3.0
    assert bench.plan(backend="auto", **WAIT).artifact.backend == "inductor"
    bench.work()
    assert bench.tasks == [("inductor", "build")]
    assert not bench.plan(backend="auto").rivals["iree"]()
    bench.work()
    assert bench.plan(backend="auto").artifact.backend == "iree"
    assert sorted(bench.tasks[1:]) == [("inductor", "timing"), ("iree", "build"), ("iree", "timing")]


@pytest.mark.parametrize("is_by_effort", [False, True])
def test_a_thorough_auto_times_what_it_builds(bench, is_by_effort):
    bench.settings.try_all = not is_by_effort
    bench.plan(backend="auto", options=Options(effort="high") if is_by_effort else None, **WAIT)
    bench.work()
    assert bench.tasks == [("inductor", "build"), ("inductor", "timing")]


@pytest.mark.parametrize(("speedup", "tried"), [(1.5, {"GELU"}), (3.0, {"GELU", "SiLU"})])
def test_a_second_backend_is_tried_on_the_heaviest_block_and_goes_on_only_if_it_wins(bench, speedup, tried):
    bench.speedups["iree"] = speedup
    for _ in range(3):
        plans = {cls: bench.plan(cls, backend="auto", **WAIT) for cls in (nn.SiLU, nn.GELU)}
        try_rivals([plans[nn.GELU], plans[nn.SiLU]])
        bench.work()
    assert {job.region for job in bench.jobs.all() if job.backend == "iree"} == tried


def test_auto_builds_for_all_sizes_and_code_for_one_size_is_a_rival(bench):
    def run(size):
        return bench.plan(nn.SiLU, size, backend="auto", **WAIT)

    assert run(4).artifact is run(5).artifact and not run(4).have_timed()
    bench.work()
    bench.speedups["inductor"] = 3.0
    run(4).rivals["inductor at exact sizes"]()
    bench.work()
    assert [run(size).artifact.entry.key.parts["sizes"] for size in (4, 5)] == ["[[1,4,8]]", "[[1,null,null]]"]


def test_the_build_whose_calls_do_the_most_work_goes_first(bench):
    light, heavy = (bench.plan(cls).awaited for cls in (nn.SiLU, nn.GELU))
    light.work, heavy.work = 1, 9
    assert bench.queue.start_next() is heavy


def test_auto_leaves_a_block_in_eager_once_it_was_timed_and_is_to_blame(bench):
    bench.speedups["inductor"] = 0.9
    assert not bench.plan(backend="auto", **WAIT).have_timed()
    bench.work()
    assert bench.plan(backend="auto", **WAIT).reason == "inductor was not faster than eager"


def test_a_cancelled_build_is_asked_for_again_by_the_next_run_only(bench):
    planner = bench.planner(**WAIT)
    bench.queue.cancel(planner.plan().request.job.id)
    assert planner.plan() == Eager("its build was cancelled")
    assert bench.queue.open_requests() == []
    assert isinstance(bench.plan(**WAIT), Compiled)


def test_a_declined_block_descends_and_stays_so_after_a_retry(bench):
    bench.records["inductor"] = {"declined": "it keeps state between calls"}
    assert bench.plan(**WAIT) == Descend("it keeps state between calls")
    assert bench.retry.forget_all() == 0
    assert isinstance(bench.plan(**WAIT), Descend)
    assert len(bench.tasks) == 1


def test_a_backend_that_cannot_call_python_does_not_cost_the_other_its_block(bench):
    bench.records["iree"] = {"declined": "this backend cannot call it", "calls_back": True}
    assert isinstance(bench.plan(backend="iree", **WAIT), Descend)
    assert bench.plan(backend="auto", **WAIT).artifact.backend == "inductor"


def test_a_trace_that_failed_is_this_machines_affair_and_a_retry_forgets_it(bench):
    bench.fails["SiLU"] = "compiler", "export"
    assert isinstance(bench.plan(**WAIT), Descend)
    assert (bench.cache.all_keys(), bench.cache.own.notes("failed", local=False)) == ([], {})
    bench.fails.clear()
    assert bench.plan(**WAIT).failure is not None
    assert bench.retry.forget_all() == 1
    assert isinstance(bench.plan(**WAIT), Compiled)


def test_one_class_cannot_switch_off_others(bench):
    bench.fails["SiLU"] = "crash", "compile"
    for size in range(2, 8):
        assert bench.plan(nn.SiLU, size, **WAIT).failure.kind == "crash"
    assert isinstance(bench.plan(nn.GELU, **WAIT), Compiled)


def test_three_classes_that_time_out_stop_the_rest_which_say_why(bench, caplog):
    classes = nn.SiLU, nn.GELU, nn.ReLU, nn.Tanh
    for cls in classes:
        bench.fails[cls.__name__] = "timeout", "compile"
        bench.plan(cls)
    bench.work()
    assert [job.state for job in bench.jobs.all()] == ["failed"] * 3 + ["dropped"]
    assert "SiLU, GELU, ReLU" in bench.jobs.all()[-1].reason
    assert "builds nothing more" in caplog.text
    assert "no other block is tried" in bench.plan(nn.Tanh).reason


@pytest.mark.parametrize("failure", [("unavailable", "start"), ("disk", "compile"), ("crash", "compile")], ids=str)
def test_a_retry_counts_and_clears_what_is_listed(bench, failure):
    bench.fails["SiLU"] = failure
    for backend in ("inductor", "iree"):
        bench.plan(backend=backend, **WAIT)
    assert [job.state for job in bench.jobs.all()] == ["failed"] * 2
    assert bench.retry.forget_all() == 2
    assert (bench.jobs.all(), bench.retry.forget_all()) == ([], 0)
    bench.fails.clear()
    assert isinstance(bench.plan(**WAIT), Compiled)


def test_a_retry_from_the_command_line_clears_the_list_too(bench):
    bench.fails["SiLU"] = "disk", "compile"
    bench.plan(**WAIT)
    History(bench.cache).announce_retry("now")
    bench.retry.follow_command_line()
    assert bench.jobs.all() == []


def test_the_next_backend_follows_a_failure_without_another_run(bench):
    bench.fails["SiLU"] = "crash", "compile"
    awaited = bench.plan(backend="auto").awaited
    bench.work(until=awaited.ended.is_set)
    assert standing(awaited) == "it is being built in the background"
    bench.fails.clear()
    bench.work()
    meta = bench.plan(backend="auto").artifact.entry.meta
    assert meta["second_choice"] == "its first build, with inductor, failed (crash)"


def test_cache_only_asks_for_nothing(bench):
    bench.settings.mode = "cache-only"
    assert "cache-only" in bench.plan(**WAIT).reason
    assert (bench.jobs.all(), bench.library.misses) == ([], {"SiLU 1×4×8"})


@pytest.mark.parametrize("why", ["unused", "evicted"])
def test_a_loaded_artifact_is_let_go(bench, why):
    artifact = weakref.ref(bench.plan(**WAIT).artifact)
    bench.library.drop_unused()
    assert artifact().program is not None
    if why == "unused":
        bench.clock.now += 2 * 3600
    else:
        bench.cache.own.clear()
    bench.library.drop_unused()
    gc.collect()
    assert artifact() is None


def rehearse(bench, ops=("sin.default",), size=4):
    """Gives how a rehearsal of these ops around the artifact has ended, and whether it took a job."""
    plan = bench.plan(**WAIT)
    tape = {"givens": [(0, [size], [1], "float32")], "entries": [(op, [], {}, 1) for op in ops], "outputs": [1]}
    rehearsal = Rehearsal(tape, [plan.artifact.entry], 0)
    if is_new := isinstance(request := plan.candidate.rehearsal(rehearsal), RehearsalRequest):
        bench.queue.submit(request)
        bench.work()
    return plan.candidate.rehearsal(rehearsal), is_new


def test_a_rehearsal_holds_for_the_same_ops_at_any_size_under_one_allocator(bench, monkeypatch):
    bench.plan(**WAIT)
    assert [kind for _, kind in bench.tasks] == ["build"], "none is asked for before a graph would pay"
    assert [rehearse(bench), rehearse(bench, size=8)] == [(None, True), (None, False)]
    assert rehearse(bench, ops=["sin.default", "cos.default"]) == (None, True)
    monkeypatch.setattr(host, "worker_setup", lambda _: {"arguments": {}, "allocator": "another"})
    assert rehearse(bench) == (None, True)


def test_a_rehearsal_that_aborts_costs_only_the_graph_and_is_not_repeated(bench):
    bench.rehearsal_fails_with = "crash"
    (failure, _), again = rehearse(bench), rehearse(bench)
    assert again == (failure, False) and "It still runs compiled" in failure.explain()
    assert isinstance(bench.plan(**WAIT), Compiled)


@pytest.fixture
def heavy(bench, monkeypatch):
    monkeypatch.setattr(drafts, "_LEAST_PRODUCTS", 0)
    return bench


def recipe_of(plan):
    return plan.artifact.entry.meta["recipe"]


@pytest.mark.parametrize("backend", ["inductor", "auto"])
def test_a_sampler_waits_only_for_a_draft_which_the_real_build_replaces(heavy, backend):
    assert recipe_of(heavy.plan(backend=backend, **WAIT)) == "draft"
    assert isinstance(heavy.plan(backend=backend), Eager), "only a sampler that waits takes a draft"
    assert recipe_of(heavy.plan(backend=backend, **WAIT)) == "draft"
    heavy.work()
    final = heavy.plan(backend=backend, **WAIT)
    assert (recipe_of(final), final.artifact.entry.meta["why"]) == ("only", "")
    assert [kind for _, kind in heavy.tasks] == ["draft", "build"]


def test_a_new_size_runs_the_same_draft_without_a_wait(heavy):
    first = heavy.plan(nn.SiLU, 4, **WAIT)
    heavy.work()
    assert heavy.planner(nn.SiLU, 9, **WAIT).plan().artifact is first.artifact


def test_a_draft_does_not_outlast_a_build_that_was_not_faster(heavy):
    heavy.speedups["inductor"] = 0.9
    for _ in range(2):
        heavy.plan(backend="auto", **WAIT).have_timed()
        heavy.work()
    assert heavy.plan(backend="auto", **WAIT).reason == "inductor was not faster than eager"


@pytest.mark.parametrize(("kind", "failures"), [("compiler", 0), ("crash", 1)])
def test_without_a_draft_the_sampler_waits_for_the_build(heavy, kind, failures):
    heavy.fails["draft"] = kind, "compile"
    assert recipe_of(heavy.plan(**WAIT)) == "only"
    assert [job.state for job in heavy.jobs.all()].count("failed") == failures


def test_cancelling_a_draft_ends_the_wait(heavy):
    planner = heavy.planner(**WAIT)
    heavy.queue.cancel(planner.plan().request.job.id)
    assert planner.plan() == Eager("its build was cancelled")
    assert heavy.queue.open_requests() == [], "the real build is cancelled with it"


@pytest.mark.parametrize(
    ("widgets", "settings"),
    [
        ({"on_failure": "error"}, {}),
        ({"options": Options(shapes="static")}, {}),
        ({"needs_final_code": True}, {}),
        ({"backend": "iree"}, {}),
        ({}, {"try_all": True}),
        ({}, {"recipe": {"inductor": "only"}}),
    ],
    ids=str,
)
def test_who_needs_the_final_code_waits_for_it(heavy, widgets, settings):
    vars(heavy.settings).update(settings)
    assert recipe_of(heavy.plan(**WAIT, **widgets)) == "only"
