"""What `--pretend` leaves out: the full-size models, and the plan for a real card."""

import math

import pytest
import torch

from card_check.machine import collect_tests
from card_check.plan import GPU_TESTS, plan
from card_check.schedule import SKIPPED, Room
from cases import PUBLISHED
from checkpoints import full_layout, stored_name


@pytest.mark.parametrize(
    ("name", "family", "published_millions"),
    [("sd15", "SD15", 860), ("sdxl", "SDXL", 2567), ("flux", "Flux", 11901), ("wan", "WAN21_T2V", 1419)],
)
def test_comfyui_takes_each_model_for_the_published_one(comfyui, name, family, published_millions):
    from comfy.model_detection import model_config_from_unet

    layout = full_layout(PUBLISHED[name].published)
    assert all(layout[stored_name(tensor)] == layout[tensor] for tensor in layout)
    count = sum(math.prod(tensor.shape) for tensor in layout.values())
    assert round(count / 1e6) == published_millions
    assert PUBLISHED[name].published.weights_gb == pytest.approx(2 * count / 2**30, abs=0.1)
    assert sum(math.prod(layout[tensor].shape) for tensor in set(map(stored_name, layout))) < 1.6e9

    tensors = {key: torch.empty(tensor.shape, device="meta") for key, tensor in layout.items()}
    assert type(model_config_from_unet(tensors, "")).__name__ == family


def test_every_gpu_test_is_a_part_and_one_of_each_kind_comes_first(tmp_path):
    tests = collect_tests(GPU_TESTS)
    parts = plan(list(PUBLISHED), tests, Room(16, 128, 78), tmp_path, pretend=False)
    ordered = [part.command[-1] for part in parts if part.is_test]
    functions = {test.partition("[")[0] for test in tests}
    assert sorted(ordered) == sorted(tests)
    assert len(tests) > len(functions) > 1
    assert {test.partition("[")[0] for test in ordered[: len(functions)]} == functions
    assert len({part.name for part in parts}) == len(parts)
    assert [part.name for part in parts[: len(PUBLISHED) + 1]] == ["test-0", *(f"{case}-Kiln" for case in PUBLISHED)]


def test_a_model_larger_than_the_ram_is_skipped(tmp_path):
    parts = plan(["flux", "vae"], [], Room(8, 14, 8), tmp_path, pretend=False)
    assert [part.name for part in parts if part.outcome != SKIPPED] == ["vae-Kiln"]


def test_the_gpu_tests_are_listed_without_xdist(monkeypatch):
    with_xdist = collect_tests(GPU_TESTS)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    assert collect_tests(GPU_TESTS) == with_xdist != [GPU_TESTS]
