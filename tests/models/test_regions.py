"""Which modules are compiled whole, and which of them share an artifact."""

import pytest
import torch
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
    from comfyui_kiln.runtime.blocks.regions import find_regions

    return find_regions


def test_a_feed_forward_with_its_own_forward_stays_in_its_block(find_regions):
    block = Block(FeedForward(nn.Linear(256, 256), nn.Linear(256, 256)))
    assert find_regions(nn.ModuleList([block])) == [block]


def test_a_stage_that_takes_more_than_one_input_is_run_by_python(find_regions):
    layer = nn.Linear(256, 256)
    assert find_regions(nn.ModuleList([Block(Stage(layer))])) == [layer]


class Tower(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.entry = nn.Linear(256, 256)
        self.blocks = nn.ModuleList(Block(nn.Linear(256, 256)) for _ in range(depth))

    def forward(self, x):
        return self.blocks[-1](self.entry(x))


def test_a_single_block_is_compiled_with_the_layers_around_it(find_regions):
    single, double = Tower(1), Tower(2)
    assert find_regions(nn.ModuleList([single, double])) == [single, double.entry, *double.blocks]


@pytest.mark.parametrize(
    ("device", "precision", "is_region"), [("cpu", "model", True), ("meta", "model", False), ("meta", "bf16", True)]
)
def test_a_lone_product_is_left_alone_off_the_cpu(comfyui, tmp_path, monkeypatch, device, precision, is_region):
    from comfyui_kiln.runtime.engine import Engine
    from comfyui_kiln.runtime.options import NodeOptions, Options
    from comfyui_kiln.runtime.subjects import MODEL

    monkeypatch.setenv("KILN_MODE", "cache-only")
    layer, engine = nn.Linear(256, 256, device=device), Engine(tmp_path)
    model = nn.ModuleList([layer])
    run = engine.start_run(MODEL, NodeOptions("inductor", options=Options(precision=precision)), model)
    with torch.no_grad():
        assert run.run_step(model, lambda: layer(torch.ones(1, 2, 256, device=device))).shape == (1, 2, 256)
    run.finish()
    engine.close()
    assert engine.journal.calls["eager"] == is_region


def test_a_product_is_lone_only_with_nothing_to_fuse(comfyui):
    from comfyui_kiln.runtime.blocks.regions import is_lone_product

    layer = nn.Conv2d(1, 1, 1)
    assert is_lone_product(nn.Sequential(layer, nn.Dropout()))
    assert not any(map(is_lone_product, [nn.Sequential(layer, nn.SiLU()), Block(layer), nn.LayerNorm(1)]))


def test_blocks_that_only_note_their_number_are_equal(comfyui):
    import comfy.ops
    from comfy.ldm.lumina.model import JointTransformerBlock
    from comfy.ldm.wan.model import VaceWanAttentionBlock

    from comfyui_kiln.runtime.blocks.block import Block as Described

    settings = {"operation_settings": {"operations": comfy.ops.disable_weight_init}}
    noting = [JointTransformerBlock(number, 64, 2, 2, 16, 2.0, 1e-5, True, **settings) for number in (1, 2)]
    reading = [VaceWanAttentionBlock("t2v_cross_attn", 64, 64, 2, block_id=number, **settings) for number in (1, 2)]
    blocks = [Described(block, torch.float32, torch.device("cpu")) for block in (*noting, *reading)]
    assert [block.obstacle for block in blocks] == [None] * 4
    assert len({block.digest for block in blocks[:2]}) == 1
    assert len({block.digest for block in blocks[2:]}) == 2
