"""Which modules are compiled whole."""

import pytest
from torch import nn


class FeedForward(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x).relu())


class Stage(nn.Sequential):
    def forward(self, x, context):
        return self[0](x) + context


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


@pytest.fixture
def find_regions(comfyui):
    from comfyui_kiln.runtime.regions import find_regions

    return find_regions


def test_a_feed_forward_with_its_own_forward_stays_in_its_block(find_regions):
    block = Block(FeedForward(nn.Linear(256, 256), nn.Linear(256, 256)))
    assert find_regions(nn.ModuleList([block])) == [block]


def test_a_stage_that_takes_more_than_one_input_is_run_by_python(find_regions):
    layer = nn.Linear(256, 256)
    assert find_regions(nn.ModuleList([Block(Stage(layer))])) == [layer]
