"""A block's description is kept from call to call and from run to run, so every change to the block must end it."""

import pytest
import torch
from torch import nn

CPU = torch.device("cpu")


@pytest.fixture
def module(comfyui):
    import comfy.ops

    layers = nn.Sequential(comfy.ops.manual_cast.Linear(4, 4, bias=False), nn.GELU(), nn.Sequential(nn.SiLU()))
    layers[1].sizes = [[1], 2]
    return layers


def described(module):
    from comfyui_kiln.runtime.blocks.block import Block

    block = Block(module, torch.float32, CPU)
    assert block.is_current(torch.float32, CPU) and block.resume()
    return block


CHANGES = {
    "setting": lambda module: setattr(module[1], "approximate", "tanh"),
    "new setting": lambda module: setattr(module[1], "gain", 2),
    "lost setting": lambda module: delattr(module[1], "approximate"),
    "setting changed in place": lambda module: module[1].sizes[0].append(3),
    "child": lambda module: module[2].__setitem__(0, nn.ReLU()),
    "new bias": lambda module: setattr(module[0], "bias", nn.Parameter(torch.ones(4))),
    "new buffer": lambda module: module[1].register_buffer("gain", torch.ones(1)),
    "hook": lambda module: module[2][0].register_forward_pre_hook(print),
    "forward": lambda module: setattr(module[2][0], "forward", torch.relu),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(module, change):
    block = described(module)
    CHANGES[change](module)
    assert not block.is_current(torch.float32, CPU)
    assert not block.resume()


def test_a_weight_that_is_gone_ends_it_at_the_next_run(module):
    block = described(module)
    module[0].weight = None
    assert not block.resume()


def test_other_weights_and_loader_notes_change_only_the_layout(module):
    block = described(module)
    assert block.weights.layout() == (((4, 4), torch.float32),)
    module[0].weight = nn.Parameter(torch.ones(4, 4, dtype=torch.float16).t())
    module[0].comfy_patched_weights = True
    assert block.is_current(torch.float32, CPU)
    assert block.weights.layout() == (((4, 4), torch.float16),)
    assert block.weights.take([])[0].is_contiguous()

    module[0].weight_function = [torch.neg]
    assert block.weights.layout() == (((4, 4), torch.float32),)
    assert torch.equal(block.weights.take([])[0], -torch.ones(4, 4))


def test_a_missing_bias_is_the_same_with_dynamic_vram(module):
    usual = described(module).digest
    del module[0].bias
    module[0].bias = None
    assert described(module).digest == usual
