"""What a block call costs the host on the simulated card: allocations, driver queries and waits."""

import pytest
import torch

from card import blocks
from card.device import Card
from inductor.programs import error

pytestmark = pytest.mark.torch_internals


def allocated_by_libraries(counts):
    """Attention has no form that writes to given memory, and convolutions use theirs only in 16 bits."""
    return sum(kernel.name in ("convolution", "scaled_dot_product_attention") for kernel in counts.kernels)


@pytest.mark.parametrize(
    ("make", "architecture"), blocks.USUAL_CARDS.items(), ids=lambda each: getattr(each, "__name__", each)
)
def test_a_call_allocates_its_results_and_one_arena_and_asks_the_driver_nothing(make, architecture):
    block = make()
    with Card(architecture, computes=False) as card:
        program = card.load(block)
        card.run(program, block.tensors)  # chooses the attention kernels
        for _ in range(2):
            results, counts = card.run(program, block.tensors)
            assert counts.allocations - allocated_by_libraries(counts) <= len(results) + 1
            assert (counts.driver_queries, counts.synchronisations) == (0, 0)
            assert all(result.untyped_storage().nbytes() == result.nbytes for result in results)


def test_inputs_at_odd_addresses_are_copied_first():
    """The card fails a launch whose pointers are less aligned than its kernel assumes."""
    block = blocks.vae()
    shifted = [torch.empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor) for tensor in block.tensors]
    with Card(blocks.USUAL_CARDS[blocks.vae]) as card:
        program = card.load(block)
        (expected,), _ = card.run(block.eager, block.tensors)
        with card.counting():
            (result,) = program(shifted)
    assert error(result, expected) < 1e-5
