"""Python stacks are taken before a kill and at a crash."""

import os

import psutil
import pytest


@pytest.mark.parametrize(
    ("steps", "tight", "kind", "function"),
    [
        (["mark=ready", "sleep"], {"stall_s": 0.3}, "stalled", "sleep"),
        (["mark=ready", "spin"], {"deadline_s": 0.3}, "timeout", "spin"),
        (["hold_the_gil"], {"deadline_s": 0.3}, "timeout", "hold_the_gil"),
        (["allocate=60", "mark=ready", "sleep"], {"memory_bytes": 50 * 2**20}, "memory", "<module>"),
    ],
)
def test_stacks_show_where_the_child_was(started, limits, tmp_path, steps, tight, kind, function):
    child = started("enrol", *steps)
    outcome = child.watch(limits(**tight))
    assert outcome.kind == kind
    assert f"in {function}\n" in outcome.stacks + "\n"
    child.close()
    assert sorted(os.listdir(tmp_path)) == ["log", "ready"]


def test_each_process_has_its_own_stacks_apart_from_the_output(started, limits):
    child = started("enrol", "helper=enrol,mark=ready,chatter", "sleep")
    _, first, second = child.watch(limits(deadline_s=0.3)).stacks.split("Process ")
    assert first.startswith(f"{child.pid}:")
    assert "in sleep" in first
    assert "in chatter" in second
    assert "still here" not in first + second


def test_a_process_that_holds_the_gil_hides_no_others_stack(started, limits):
    child = started("enrol", "helper=enrol,mark=second,sleep", "await_mark=second", "hold_the_gil")
    _, first, second = child.watch(limits(deadline_s=0.3)).stacks.split("Process ")
    assert "in hold_the_gil" in first
    assert "in sleep" in second


def test_a_stopped_child_still_answers(started, limits):
    child = started("enrol", "mark=ready", "spin")
    psutil.Process(child.pid).suspend()
    outcome = child.watch(limits(stall_s=0.3))
    assert outcome.kind == "stalled"
    assert "compiler.py" in outcome.stacks


def test_a_crash_leaves_its_stack(start, limits):
    outcome = start("enrol", "segfault").watch(limits())
    assert outcome.kind == "crash"
    assert "in segfault" in outcome.stacks


def test_a_program_that_is_not_enrolled_gives_none(started, limits):
    outcome = started("mark=ready", "sleep").watch(limits(deadline_s=0.1))
    assert (outcome.kind, outcome.stacks) == ("timeout", "")
