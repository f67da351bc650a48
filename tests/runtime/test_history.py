import types
from dataclasses import replace

import pytest

from comfyui_kiln.runtime.artifacts.cache import Cache
from comfyui_kiln.runtime.artifacts.history import Circumstances, History
from comfyui_kiln.runtime.builds.circuit_breaker import CircuitBreaker
from comfyui_kiln.runtime.failure import Failure
from comfyui_kiln.runtime.settings import Settings
from comfyui_kiln.store import Key, store

KEY = Key({"region": "Block"})
THEN = Circumstances(timeout_s=60, stall_s=10, memory_bytes=1000, memory_is_automatic=True, toolchain="g++ 12")


def failure(kind, stage="compile"):
    return Failure(kind, "inductor", "Block", stage, "because")


@pytest.fixture
def open_history(tmp_path):
    return lambda: History(Cache(Settings(), tmp_path / "cache", tmp_path))


@pytest.mark.parametrize(
    ("kind", "change", "is_retried"),
    [
        ("timeout", {}, False),
        ("timeout", {"timeout_s": 30}, False),
        ("timeout", {"timeout_s": 61}, True),
        ("timeout", {"memory_bytes": 9000}, False),
        ("stalled", {"stall_s": 11}, True),
        ("memory", {"memory_bytes": 1100}, False),
        ("memory", {"memory_bytes": 1100, "memory_is_automatic": False}, True),
        ("memory", {"memory_bytes": 2000}, True),
        ("crash", {"timeout_s": 600}, False),
        ("crash", {"toolchain": "g++ 13"}, True),
        ("compiler", {"version": "99"}, True),
    ],
)
def test_a_failure_outlives_a_restart_until_its_cause_may_have_changed(open_history, kind, change, is_retried):
    open_history().note_failure(KEY, "fast", failure(kind), THEN)
    assert open_history().failure(KEY, "fast", replace(THEN, **change)) == (None if is_retried else failure(kind))
    assert open_history().failure(KEY, "plain", THEN) is None


@pytest.mark.parametrize(("kind", "is_shared"), [("timeout", False), ("memory", False), ("compiler", True)])
def test_a_lack_of_time_or_memory_stays_with_its_machine(open_history, monkeypatch, kind, is_shared):
    open_history().note_failure(KEY, None, failure(kind), THEN)
    monkeypatch.setattr(store, "machine_id", lambda: "another")
    assert (open_history().failure(KEY, "fast", THEN) is not None) == is_shared


def test_a_retry_forgets(open_history):
    open_history().note_failure(KEY, None, failure("crash"), THEN)
    assert open_history().forget_failures() == 1
    assert open_history().failure(KEY, "fast", THEN) is None


def test_a_backend_that_keeps_failing_is_left_alone_until_a_limit_rises():
    breaker = CircuitBreaker()
    for region in "AB":
        breaker.note_failure(replace(failure("timeout"), region=region), THEN)
    breaker.note_success("inductor")
    for region in "CDE":
        assert breaker.of("inductor", THEN) is None
        breaker.note_failure(replace(failure("timeout"), region=region), THEN)
    assert breaker.of("inductor", THEN).kind == "timeout"
    assert breaker.of("iree", THEN) is None
    assert breaker.of("inductor", replace(THEN, timeout_s=61)) is None


def test_blocks_that_a_compiler_refuses_stop_no_other():
    breaker = CircuitBreaker()
    for region in "ABCDE":
        breaker.note_failure(replace(failure("compiler"), region=region), THEN)
    assert breaker.of("inductor", THEN) is None


def test_a_rejection_lasts_as_long_as_what_had_changed_torch(open_history):
    entry = types.SimpleNamespace(id="entry")
    open_history().reject(entry.id, failure("mismatch"), ["Tensor.add by pack"])
    assert open_history().rejection(entry, ["Tensor.add by pack", "torch.load by other"]) is not None
    assert open_history().rejection(entry, ["torch.load by other"]) is None
