import itertools

import pytest

from comfyui_kiln.cli.shrink import Pipeline, fewest, gist, shortest_range


@pytest.mark.parametrize("count", range(8))
def test_the_items_that_fail_only_together_are_found(count):
    for size in range(4):
        for guilty in itertools.combinations(range(count), size):
            assert fewest(range(count), set(guilty).issubset) == list(guilty)


def test_an_item_goes_once_the_one_that_needed_it_has_gone():
    assert fewest("abc", lambda kept: "c" in kept and ("b" not in kept or "a" in kept)) == ["c"]


def test_one_item_among_many_takes_few_trials():
    trials = []
    assert fewest(range(256), lambda kept: trials.append(kept) or 200 in kept) == [200]
    assert len(trials) < 25


@pytest.mark.parametrize("count", range(1, 10))
def test_the_range_that_holds_the_failure_is_found(count):
    for first, last in itertools.combinations_with_replacement(range(count), 2):
        found = shortest_range(count, lambda start, stop, first=first, last=last: start <= first and last < stop)
        assert found == (first, last + 1)


def test_a_failure_that_no_part_shows_keeps_the_whole():
    assert shortest_range(9, lambda start, stop: False) == (0, 9)


PIPELINE = Pipeline("--x-pass-pipeline=builtin.module(a, util.func(b{c=1,2 d=f(x)}, e), g)")


def test_a_pipeline_is_split_at_its_passes_and_not_inside_their_options():
    assert PIPELINE.passes == ["a", "b{c=1,2 d=f(x)}", "e", "g"]


@pytest.mark.parametrize(
    ("positions", "text"),
    [([2], "util.func(e)"), ([0, 3], "a,g"), ([1, 3], "util.func(b{c=1,2 d=f(x)}),g")],
)
def test_passes_that_stay_keep_their_nesting(positions, text):
    assert PIPELINE.with_only(positions) == f"--x-pass-pipeline=builtin.module({text})"


def test_another_flag_with_commas_is_no_pipeline():
    assert Pipeline("--iree-llvmcpu-target-cpu-features=+avx,+fma").passes == []


def test_an_error_stays_the_same_under_other_names_and_sizes():
    whole = "/tmp/0/graph.mlir:53:9: error: function 'main$dispatch_0' uses 328192 bytes of shared memory"
    part = "graph.mlir:4:10: error: function 'main$dispatch_13_f32' uses 16640 bytes of shared memory"
    other = "graph.mlir:4:10: error: failed to legalize operation 'arith.mulf'"
    assert gist(whole) == gist(part) != gist(other)
