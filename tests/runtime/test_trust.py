"""What a comparison with eager vouches for, and how much time the rotation takes."""

import pytest

from comfyui_kiln.runtime import host
from comfyui_kiln.runtime.artifacts.cache import Cache
from comfyui_kiln.runtime.artifacts.history import History
from comfyui_kiln.runtime.artifacts.trust import Trust, Verification
from comfyui_kiln.runtime.settings import Settings
from comfyui_kiln.runtime.tuning.balance import Balance
from comfyui_kiln.runtime.tuning.rotation import Rotation
from runtime.fakes import entry

COMPARED = ((2, 400, 64), (2, 77, 64))
PASSED = Verification(1e-6, 2.0, 1000)


@pytest.fixture
def history(tmp_path):
    return History(Cache(Settings(), tmp_path, tmp_path))


def recall(history, shapes=COMPARED, surroundings=None):
    """As a server that has just started."""
    return Trust(entry("Block"), history).recall(shapes, surroundings or {}, at_any_size=False)


@pytest.mark.parametrize(
    ("tokens", "is_trusted"),
    [((2, 1500, 64), True), ((3, 131, 64), True), ((2, 1700, 64), False), ((1, 800, 64), False), ((2, 120, 64), False)],
    ids=["larger", "odd", "far beyond", "a batch of one", "another method of multiplying"],
)
def test_other_sizes(history, tokens, is_trusted):
    Trust(entry("Block"), history).remember(COMPARED, {}, PASSED)
    assert recall(history) == PASSED
    found = recall(history, (tokens, COMPARED[1]))
    assert (found is not None and found.error is None) == is_trusted


def test_it_holds_only_in_the_same_surroundings(history, monkeypatch):
    wrapped, trust = {"Tensor.add by pack": print}, Trust(entry("Block"), history)
    trust.remember(COMPARED, wrapped, PASSED)
    assert trust.recall(COMPARED, wrapped, at_any_size=False) == PASSED
    assert recall(history) is recall(history, surroundings=wrapped) is None
    assert trust.recall(COMPARED, {"Tensor.add by pack": len}, at_any_size=False) is None

    trust.remember(COMPARED, {}, PASSED)
    assert recall(history) == PASSED and recall(history, surroundings=wrapped) is None
    monkeypatch.setattr(host, "version", lambda: "a newer ComfyUI")
    assert recall(history) is None


@pytest.mark.parametrize(("step_s", "comparison_s"), [(10, 3), (0.5, 0.2), (0.05, 0.1)])
def test_the_rotation_takes_its_share_and_reaches_every_call(step_s, comparison_s):
    rotation, compared, steps = Rotation(0.01), [], 20_000
    for _ in range(steps):
        if (call := rotation.next_call(40)) is not None:
            compared.append(call)
            rotation.pay(comparison_s)
        rotation.earn(step_s)
    assert len(compared) * comparison_s / (steps * step_s) == pytest.approx(0.01, rel=0.05)
    assert set(compared[:40]) == set(range(40))


def test_the_balance_sums_servers_and_restarts(history):
    first, second = Balance(history), Balance(history)
    first.add(saved_s=600, spent_s=100)
    second.add(saved_s=240, spent_s=80)
    first.add(saved_s=0.5)
    assert Balance(history).seconds() == {"saved_s": 840, "spent_s": 180}
    assert first.seconds()["saved_s"] == 840.5
