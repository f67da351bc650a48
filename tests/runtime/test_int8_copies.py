"""When the 8-bit copy of a weight is kept, and when it is made anew."""

import pytest
import torch

from comfyui_kiln.backends.ops.int8 import quantise_weight


@pytest.fixture
def copy_of(comfyui):
    from comfyui_kiln.runtime.blocks.int8_copies import Int8Copies

    copies, block = Int8Copies(), torch.nn.Module()
    return lambda weight, period=None: copies.substitute(block, [torch.ones(1), weight], [1], 1, period)[1]


@pytest.fixture
def weight():
    return torch.randn(16, 64).bfloat16()


def test_it_is_kept_while_the_values_are_the_same(copy_of, weight):
    assert copy_of(weight) is copy_of(weight.clone()) is copy_of(weight, object())


@pytest.mark.parametrize("change", [lambda w: w[3, 5].add_(1), lambda w: w.neg_(), lambda w: w.copy_(w.flip(1))])
def test_a_change_in_place_is_followed(copy_of, weight, change):
    with torch.inference_mode():
        weight = weight.clone()
        before = copy_of(weight, object())
        change(weight)
        after = copy_of(weight, object())
    assert not torch.equal(before, after)
    assert torch.equal(after, quantise_weight(weight)[0])


def test_comfyui_gets_the_memory_back(copy_of, weight):
    import comfy.model_management

    kept = copy_of(weight)
    comfy.model_management.unload_all_models()
    assert copy_of(weight) is not kept


def test_nothing_is_kept_without_room(copy_of, weight, monkeypatch):
    import comfy.model_management

    monkeypatch.setattr(comfy.model_management, "get_free_memory", lambda device: 0)
    assert copy_of(weight) is not copy_of(weight)
