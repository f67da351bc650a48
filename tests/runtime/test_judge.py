"""What `auto` concludes from the times of real steps."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from comfyui_kiln.runtime.artifacts.cache import Cache
from comfyui_kiln.runtime.artifacts.history import History
from comfyui_kiln.runtime.settings import Settings
from comfyui_kiln.runtime.tuning.judge import Judge, Way
from comfyui_kiln.runtime.tuning.record import ModelRecord, record_name

PLAIN = [(10, 0)] * 9


class Server:
    def __init__(self, folder):
        self.history = History(Cache(Settings(), folder, folder))
        self.timings, self.timings_end = 0, True
        self.restart()

    def restart(self):
        self.record = ModelRecord(self.history, "model")

    def have_timed(self):
        self.timings += 1
        return self.timings_end

    def build(self, eager_s, size="512"):
        """Two steps that run uncompiled meanwhile."""
        judge = Judge(self.record, decides=True)
        for seconds in (eager_s, 2 * eager_s):
            assert judge.way(size, is_alone=False) is Way.AS_PLANNED
            judge.note_eager(size, 10, seconds, is_probe=False)
        judge.end_run()

    def sample(self, steps=PLAIN, *, compiled_s, eager_s, size="512", artifact="a", blocks_s=None, decides=True):
        """`steps` are pairs of a count of calls and the seconds that a patch adds. Gives c, e for a probe, or E."""
        plans = [
            SimpleNamespace(artifact=SimpleNamespace(entry=SimpleNamespace(id=artifact)), have_timed=self.have_timed)
        ]
        self.judge, ways = Judge(self.record, decides=decides), ""
        for calls, added in steps:
            way = self.judge.way(size, is_alone=True)
            if way is Way.PROBE:
                self.judge.note_eager(size, calls, eager_s + added, is_probe=True)
            elif way is Way.AS_PLANNED:
                self.judge.note_compiled(size, calls, compiled_s + added, plans, blocks_s)
            ways += {Way.AS_PLANNED: "c", Way.PROBE: "e", Way.ASIDE: "E"}[way]
        self.sentence = self.judge.end_run()
        return ways


@pytest.fixture
def server(tmp_path):
    return Server(tmp_path)


def test_a_gain_over_the_steps_before_the_build_costs_no_eager_step_and_no_timing_even_after_a_restart(server):
    server.build(1.1)
    server.restart()
    assert server.sample(compiled_s=0.6, eager_s=1.1) == "c" * 9
    assert server.sentence == "1.8× faster: 600 ms a step, 1.1 s without Kiln"
    server.restart()
    assert server.sample(compiled_s=2.0, eager_s=4.0, size="1024") == "c" * 9
    assert (server.sentence, server.timings) == ("Compiled: 2.0 s a step", 0)


def test_with_no_baseline_at_all_one_step_is_timed_once(server):
    assert server.sample(compiled_s=0.6, eager_s=1.1) == "ccceccccc"
    server.restart()
    assert server.sample(compiled_s=0.6, eager_s=1.1) == "c" * 9


def test_a_new_size_is_timed_if_its_comparisons_make_it_look_slow(server):
    server.build(1.1)
    server.sample(compiled_s=0.6, eager_s=1.1)
    assert server.sample(compiled_s=2.0, eager_s=1.2, size="64", blocks_s=1.0) == "cccececEE"


def test_a_baseline_from_a_faster_moment_does_not_end_compiling(server):
    server.build(0.3)
    assert server.sample(compiled_s=0.6, eager_s=1.1) == "ccceccccc"
    assert server.timings == 0


def test_slow_steps_have_their_blocks_timed_before_compiling_is_given_up(server):
    server.build(1.2)
    server.timings_end = False
    assert server.sample(compiled_s=2.0, eager_s=1.2) == "ccceccccc"
    assert server.timings > 0 and server.sentence.startswith("1.7× slower")
    server.timings_end = True
    assert server.sample(compiled_s=2.0, eager_s=1.2) == "cecEEEEEE"


def test_without_the_block_to_blame_the_rest_stays_compiled(server):
    server.timings_end = False
    server.sample(compiled_s=2.0, eager_s=1.2)
    assert server.sample(compiled_s=0.9, eager_s=1.2, artifact="fewer") == "c" * 9


def test_a_verdict_outlasts_a_restart_but_not_a_retry_nor_many_steps(server):
    assert server.sample(compiled_s=2.0, eager_s=1.2) == "cccececEE"
    server.restart()
    ways = server.sample(PLAIN * 30, compiled_s=0.6, eager_s=1.2)
    assert ways.startswith("E" * 190) and ways.endswith("c" * 50)
    server.sample(compiled_s=2.0, eager_s=1.2, artifact="slower")
    server.history.forget_failures()
    server.restart()
    assert server.sample(compiled_s=0.6, eager_s=1.2).startswith("ccc")


def test_a_named_backend_is_never_probed_or_given_up(server):
    server.build(1.2)
    assert server.sample(compiled_s=2.0, eager_s=1.2, decides=False) == "c" * 9


@pytest.mark.parametrize("dear", range(1, 6))
@pytest.mark.parametrize("first", range(6))
def test_a_patch_that_makes_some_steps_dearer_does_not_mislead_it(server, dear, first):
    run = [(10, 5.0 * (step < dear)) for step in range(6)]
    assert "E" not in server.sample((run * 6)[first:], compiled_s=0.6, eager_s=1.1)


def test_a_step_that_a_cache_cuts_short_is_not_set_against_a_whole_one(server):
    steps = itertools.islice(itertools.cycle([(10, 2.0), (1, -0.5)]), 60)
    ways = server.sample(steps, compiled_s=0.6, eager_s=1.1)
    assert "E" not in ways and ways.endswith("c" * 30)


def test_rivals_are_worth_their_builds_only_after_long_use_of_one_size(server):
    server.sample(compiled_s=10, eager_s=20)
    assert not server.judge.would_repay(60)
    for _ in range(15):
        server.restart()
        server.sample(compiled_s=10, eager_s=20)
        server.sample(compiled_s=10, eager_s=20)
    assert server.judge.would_repay(60)
    server.sample(compiled_s=10, eager_s=20, size="1024")
    assert not server.judge.would_repay(60)


def test_models_of_one_class_and_other_widths_or_types_have_records_of_their_own():
    models = [torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), torch.nn.Linear(8, 16), torch.nn.Linear(8, 8).half()]
    first, same, *others = map(record_name, models)
    assert first == same and len({first, *others}) == 3


def test_timings_that_never_come_do_not_keep_slow_steps_compiled(server):
    server.timings_end = False
    assert server.sample(PLAIN * 14, compiled_s=2.0, eager_s=1.2).endswith("E" * 10)


def test_what_is_saved_at_a_size_without_a_baseline_follows_the_least_gain(server):
    server.build(1.5)
    server.sample(compiled_s=1.0, eager_s=1.5)
    assert server.judge.saved_s == pytest.approx(9 * 0.5)
    server.sample(compiled_s=4.0, eager_s=9.0, size="1024")
    assert server.judge.saved_s == pytest.approx(9 * 2.0)
