"""What a block call costs the host on the simulated card: allocations, driver queries and waits."""

import pytest
import torch
from torch.nn import functional

from card import blocks
from card.blocks import Block
from card.device import Card
from comfyui_kiln.backends.inductor.plan import planned
from inductor.programs import error, weight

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


@pytest.fixture
def cudnn(monkeypatch):
    """Its calls. It computes on the host, and like the real one takes the layout from the memory that it is given."""
    calls = []

    def convolve(image, filters, padding, stride, dilation, groups, benchmark, deterministic, allow_tf32, *, out):
        assert out.is_contiguous() or out.is_contiguous(memory_format=torch.channels_last)
        calls.append(out.shape)
        result = functional.conv2d(image.float(), filters.float(), None, stride, padding, dilation, groups)
        assert result.shape == out.shape
        return out.copy_(result)

    monkeypatch.setattr(planned, "uses_cudnn", lambda _: torch.backends.cudnn.enabled)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_convolution.out", convolve, "CPU")
        yield calls


def test_cudnn_writes_plain_convolutions_to_the_arena(card, cudnn, monkeypatch):
    def convolutions(image, filters, grouped):
        image = functional.conv2d(image, filters, stride=(2, 1), padding=(0, 1)).relu()
        image = functional.conv2d(image, grouped, groups=2).relu()
        return [functional.conv2d(image, filters, padding=1)]

    sizes = (2, 8, 15, 40), (8, 8, 3, 3), (8, 4, 3, 3)
    block = Block(convolutions, [weight(*size, dtype=torch.float16) for size in sizes])
    (expected,), program = convolutions(*block.tensors), card.load(block)
    (result,), with_cudnn = card.run(program, block.tensors)
    assert len(cudnn) == 2
    assert error(result, expected) < 2e-3
    assert with_cudnn.allocations == 3, "the arena, the grouped convolution's result, and the block's"

    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    (result,), without = card.run(program, block.tensors)
    assert len(cudnn) == 2
    assert error(result, expected) < 2e-3
    assert without.allocations > with_cudnn.allocations
