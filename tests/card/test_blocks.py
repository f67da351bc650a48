"""Whole GPU artifacts of ComfyUI's blocks, on the simulated card."""

import pytest
import torch

from card import blocks
from card.device import ARCHITECTURES, Card
from inductor.programs import error

pytestmark = pytest.mark.torch_internals


@pytest.mark.parametrize(
    ("make", "architecture"),
    [
        pytest.param(make, name, id=f"{make.__name__}-{name}", marks=[] if name == usual else [pytest.mark.slow])
        for make, usual in blocks.USUAL_CARDS.items()
        for name in ARCHITECTURES
    ],
)
def test_a_block_gives_eagers_values_for_less(make, architecture):
    block = make()
    with Card(architecture) as card:
        expected, eager = card.run(block.eager, block.tensors)
        program = card.load(block)
        card.run(program, block.tensors)
        results, compiled = card.run(program, block.tensors)
    assert max(error(*pair) for pair in zip(results, expected, strict=True)) < 1e-5
    assert {launch[0] for launch in card.log} == {binary["name"] for binary in card.build(block).handle["binaries"]}
    assert compiled.launches < eager.launches
    assert compiled.bytes_moved < eager.bytes_moved
    assert compiled.synchronisations == eager.synchronisations == 0


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)], ids=["fp16", "bf16"])
@pytest.mark.parametrize(
    ("make", "sizes"),
    [(blocks.unet_res, {"channels": 96, "height": 4, "width": 4}), (blocks.unet_transformer, {}), (blocks.vae, {})],
    ids=["unet_res", "unet_transformer", "vae"],
)
def test_a_convolutional_block_gives_eagers_values_in_16_bits(card, make, sizes, dtype, tolerance):
    block = make(**sizes, dtype=dtype)
    (result,), _ = card.run(card.load(block), block.tensors)
    (expected,), _ = card.run(block.eager, [tensor.float() for tensor in block.tensors])
    assert error(result.float(), expected) < tolerance


@pytest.mark.slow
def test_split_sums_serve_sizes_far_from_the_one_that_was_traced(card):
    program = card.load(blocks.vae(height=96, width=64, varying=((2, 3),)))
    for height, width in ((3, 2), (37, 29), (101, 67)):
        block = blocks.vae(height=height, width=width)
        (result,), _ = card.run(program, block.tensors)
        (expected,), _ = card.run(block.eager, block.tensors)
        assert error(result, expected) < 1e-5
