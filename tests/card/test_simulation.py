"""The simulated card counts what can be worked out on paper, and refuses what a real one would get wrong."""

import pytest
import torch
from torch.nn import functional

from card.blocks import Block
from card.device import CUDA, STREAM, Card

pytestmark = pytest.mark.torch_internals

SIZE = 1000
DOUBLING = Block(lambda x: [2 * x], [torch.arange(float(SIZE))], name="doubling")


@pytest.fixture
def double(card):
    """Launches the artifact's one kernel, with a tensor or an address for each pointer."""
    artifact = card.build(DOUBLING)
    (binary,) = artifact.handle["binaries"]
    card.run(card.load(DOUBLING), DOUBLING.tensors)
    ((_, programs, *_),) = card.log
    *_, function, _, _ = card._load_kernel(artifact.folder / binary["file"], binary["name"], 0, 0)
    return lambda *pointers: card._launch_kernel(
        function, programs, 1, 1, 4, 0, "OOiOO", (*pointers, SIZE, None, None), STREAM
    )


def test_a_tensor_costs_a_query_and_an_address_does_not(card, double):
    (source,) = DOUBLING.tensors
    with card.counting() as counts:
        target = torch.empty(SIZE, device=CUDA)
        double(source, target.data_ptr())
    assert torch.equal(target, 2 * source)
    assert (counts.launches, counts.allocations, counts.driver_queries, counts.bytes_moved) == (1, 1, 1, 8 * SIZE)


def test_a_wrong_address_is_refused(card, double):
    (source,) = DOUBLING.tensors
    with card.counting():
        roomy = torch.empty(2 * SIZE, device=CUDA)
        with pytest.raises(AssertionError, match="divisible by 16"):
            double(source, roomy.data_ptr() + 4)
        # Each is a read, so the test itself spoils no memory.
        with pytest.raises(AssertionError, match="16 bytes past its buffer"):
            double(roomy.data_ptr() + 4 * SIZE + 16, roomy)
        freed = torch.empty(SIZE, device=CUDA).data_ptr()
        with pytest.raises(AssertionError, match="freed"):
            double(freed, roomy)


def test_the_estimate_for_large_sizes_charges_a_strided_read_for_its_gaps():
    """Each number that is read has a sector to itself, and the small vector stays in the cache."""
    rows, width = 1024, 64
    block = Block(lambda x, y: [x[..., 0] + y], [torch.empty(rows, width, 8), torch.empty(width)])
    with Card(computes=False) as card:
        assert card.steady_counts(block).bytes_moved == rows * width * (32 + 4) + 4 * width


def test_torchs_ops_are_counted(card):
    x, weight = torch.ones(4, 8), torch.ones(2, 8)
    with card.counting() as counts:
        result = functional.linear(x.view(2, 2, 8).contiguous(), weight).relu_()
        unwritten = torch.empty(3, device="cuda")
        waited = result[0, 0, 0].item(), result.tolist(), torch.cuda.synchronize()
    assert unwritten.isnan().all()
    assert [(kernel.name, kernel.bytes_moved) for kernel in counts.kernels] == [("linear", 224), ("relu_", 64)]
    assert (counts.allocations, counts.synchronisations) == (2, len(waited))
