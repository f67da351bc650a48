"""Launch plans on the simulated card: allocations, driver queries, waits and peak memory."""

import weakref

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from card import blocks
from card.attention import pytorch_attention
from card.blocks import Block
from card.device import Card
from comfyui_kiln.backends.inductor.plan import planned
from comfyui_kiln.backends.ops.attention import run_chosen_kernel
from comfyui_kiln.backends.ops.fastest_attention import CHOOSER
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


class PeakMemory(TorchDispatchMode):
    """Of tensors without data. A library's own workspace is in neither side's figure."""

    def __init__(self, tensors):
        super().__init__()
        self._live, self.most = weakref.WeakSet(tensor.untyped_storage() for tensor in tensors), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        self._live.update(each.untyped_storage() for each in tree_leaves(results) if isinstance(each, torch.Tensor))
        self.most = max(self.most, sum(storage.nbytes() for storage in self._live))
        return results


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (blocks.vae, {"channels": 256, "out_channels": 128, "height": 1024, "width": 1024}),
        *(
            pytest.param(make, sizes, marks=pytest.mark.slow)
            for make, sizes in [
                (blocks.unet_res, {"channels": 640, "out_channels": 320, "height": 64, "width": 64}),
                (blocks.unet_transformer, {"channels": 320, "heads": 8, "height": 64, "width": 64, "context": 768}),
                (blocks.wan, {"channels": 1536, "heads": 12, "tokens": 32760, "words": 512}),
                (blocks.flux, {"channels": 3072, "heads": 24, "tokens": 4096, "words": 512}),
            ]
        ),
    ],
    ids=["vae", "unet_res", "unet_transformer", "wan", "flux"],
)
def test_a_call_at_full_size_takes_little_more_memory_than_eager(make, sizes, cudnn, monkeypatch):
    with monkeypatch.context() as patch, torch.device("meta"):
        patch.setattr(torch, "randn", lambda size, generator: torch.empty(size))
        block = make(dtype=torch.float16, **sizes)
    tensors, launches = block.tensors, []

    def peak(function):
        with torch.inference_mode(), pytorch_attention(), PeakMemory(tensors) as memory:
            function(list(tensors))
        return memory.most

    def allocate(size, stride, dtype):
        return torch.empty_strided(size, stride, dtype=dtype, device="meta")

    with Card(computes=False) as card, monkeypatch.context() as patch:
        card.build(block)
        patch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", allocate)
        patch.setattr(card, "_launch_kernel", lambda *launch: launches.append(launch))
        patch.setattr(CHOOSER, "attend", run_chosen_kernel)
        patch.setattr(torch, "cudnn_convolution", lambda *_, out: out)
        compiled, eager = peak(card.load(block)), peak(block.eager)
    assert launches
    assert compiled <= 1.1 * eager
