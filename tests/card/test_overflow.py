"""Triton kernels keep 16-bit values in fp32 between their ops. Flux relies on seeing them overflow."""

import pytest
import torch

from card import blocks
from card.blocks import Block
from inductor.overflowing import assert_same, inputs, observers

pytestmark = [
    pytest.mark.torch_internals,
    pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch opens the device to slice a fake tensor"),
]


def test_an_overflow_is_seen_as_in_eager(card):
    tensors = inputs(torch.float16)
    results, counts = card.run(card.load(Block(observers, tensors)), tensors)
    assert any(kernel.name.startswith("triton_") for kernel in counts.kernels)
    assert_same(results, tensors)


@pytest.mark.slow
def test_a_flux_block_in_fp16_ends_at_the_largest_number(card):
    block = blocks.flux(dtype=torch.float16, varying=((1,), (1,), (), (2,)))
    image, text, vector, *rest = block.tensors
    tensors = [image, torch.cat([text[..., :8].sign() * 65504, text[..., 8:]], -1), vector * 5, *rest]
    (_, result), counts = card.run(card.load(block), tensors)
    (_, expected), _ = card.run(block.eager, tensors)
    assert any(kernel.name.startswith("triton_") for kernel in counts.kernels)
    assert (expected.abs() == 65504).any()
    assert result.isfinite().all()
    assert (result.double() - expected.double()).norm() < 2e-3 * expected.double().norm()
