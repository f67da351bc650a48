import itertools

import pytest

from comfyui_kiln.runtime.dispatch.step_timer import StepTimer


def sample(timer, steps, *, compiled_s, eager_s, regions_s=1.0, epoch=0, artifacts="all"):
    """`steps` are pairs of a kind and the seconds that a patch adds. Gives c, e for a probe, or E, for each."""
    ways = ""
    for kind, added in steps:
        if timer.is_slower("sd", epoch):
            ways += "E"
        elif timer.take_probe("sd", epoch):
            timer.note_eager_step("sd", epoch, kind, eager_s + added)
            ways += "e"
        else:
            timer.note_compiled_step("sd", epoch, kind, artifacts, compiled_s + added, regions_s)
            ways += "c"
    return ways


PLAIN = [("whole", 0)] * 9


def test_fast_steps_cost_no_eager_step():
    assert sample(StepTimer(), PLAIN, compiled_s=0.6, eager_s=1.1) == "c" * 9


def test_slow_steps_are_set_against_two_eager_ones():
    assert sample(StepTimer(), PLAIN, compiled_s=2.0, eager_s=1.2) == "cccececEE"
    assert sample(StepTimer(), PLAIN, compiled_s=2.0, eager_s=2.5) == "ccceccccc"


@pytest.mark.parametrize(("eager_s", "ways"), [(0.035, "cccececEE"), (0.05, "ccceccccc")])
def test_without_the_regions_times_a_step_is_always_timed_in_eager(eager_s, ways):
    assert sample(StepTimer(), PLAIN, compiled_s=0.041, eager_s=eager_s, regions_s=None) == ways


@pytest.mark.parametrize("dear", range(1, 6))
@pytest.mark.parametrize("first", range(6))
def test_a_patch_that_makes_some_steps_dearer_does_not_mislead_it(dear, first):
    run = [("whole", 5.0 * (step < dear)) for step in range(6)]
    assert "E" not in sample(StepTimer(), (run * 6)[first:], compiled_s=0.6, eager_s=1.1)


def test_a_step_that_a_cache_cuts_short_is_not_set_against_a_whole_one():
    steps = itertools.islice(itertools.cycle([("whole", 2.0), ("first block only", -0.5)]), 60)
    ways = sample(StepTimer(), steps, compiled_s=0.6, eager_s=1.1)
    assert "E" not in ways
    assert ways.endswith("c" * 30)


def test_it_judges_again_after_a_build_and_with_other_artifacts():
    timer = StepTimer()
    assert sample(timer, PLAIN, compiled_s=2.0, eager_s=1.2).endswith("E")
    assert sample(timer, PLAIN, compiled_s=0.6, eager_s=1.2, epoch=1) == "c" * 9
    assert sample(timer, PLAIN, compiled_s=2.0, eager_s=1.2, epoch=1, artifacts="others").endswith("E")
