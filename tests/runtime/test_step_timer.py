import pytest

from comfyui_kiln.runtime.dispatch.step_timer import StepTimer


def after_steps(*seconds):
    pace = StepTimer()
    for step in seconds:
        pace.note_compiled_step("sd", step, regions_eager_s=1.0)
    return pace


def test_fast_steps_and_single_slow_ones_cost_no_eager_step():
    assert after_steps(0.6, 0.6, 0.6).reason_for_eager("sd") is None
    assert after_steps(0.6, 5.0, 5.0, 0.6).reason_for_eager("sd") is None


@pytest.mark.parametrize(("eager_s", "goes_back"), [(1.2, True), (2.5, False)])
def test_slow_steps_are_set_against_a_real_eager_one(eager_s, goes_back):
    pace = after_steps(2.0, 2.0, 2.0)
    assert pace.reason_for_eager("sd")
    assert pace.reason_for_eager("flux") is None
    pace.note_eager_step("sd", eager_s)
    for _ in range(3):
        pace.note_compiled_step("sd", 2.0, regions_eager_s=1.0)
    assert (pace.reason_for_eager("sd") is not None) == goes_back


@pytest.mark.parametrize(("eager_s", "stays_compiled"), [(0.035, False), (0.05, True)])
def test_without_the_regions_times_one_step_is_always_timed_in_eager(eager_s, stays_compiled):
    pace = StepTimer()
    for _ in range(3):
        assert pace.reason_for_eager("gpu") is None
        pace.note_compiled_step("gpu", 0.041, None)
    assert "timed in eager" in pace.reason_for_eager("gpu")
    pace.note_eager_step("gpu", eager_s)
    for _ in range(5):
        assert (pace.reason_for_eager("gpu") is None) == stays_compiled
        pace.note_compiled_step("gpu", 0.041, None)
