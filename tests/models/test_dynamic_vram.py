"""ComfyUI's own paging code, with a stand-in for the card's memory, handing a block's weights to Kiln."""

import contextlib
from unittest import mock

import pytest
import torch

# Not equal to the plain "cpu" that the weights are on, so ComfyUI pages them in.
CARD, CPU = torch.device("cpu", 0), torch.device("cpu")
GARBAGE = 0xFF


class Pages:
    """One layer's place on the card. Whatever is not pinned is evicted at once."""

    def __init__(self, fits):
        self.fits, self.pins = fits, 0
        self.memory = torch.full((1 << 16,), GARBAGE, dtype=torch.uint8)

    def fault(self, offset, size):
        self.pins += self.fits
        return b"pages" if self.fits else None

    def unpin(self, offset, size):
        self.pins -= 1
        self.memory.fill_(GARBAGE)


class Stream:
    """Offloading runs on a stream, whose one buffer takes every layer that does not fit."""

    def __init__(self):
        self.memory = torch.empty(1 << 16, dtype=torch.uint8)

    def get(self, size, offset):
        return self, offset, size

    def wait_stream(self, other):
        self.memory.fill_(GARBAGE)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        return None


@pytest.fixture
def ops(comfyui):
    import comfy.ops

    if not hasattr(comfy.ops, "cast_modules_with_vbar"):
        pytest.skip("This ComfyUI has no dynamic VRAM.")
    return comfy.ops


@contextlib.contextmanager
def card(stream):
    def as_tensor(place, device):
        owner, offset, size = place
        return owner.memory[offset : offset + size]

    with (
        mock.patch.multiple(
            "comfy.model_management",
            is_device_cpu=lambda device: False,
            get_offload_stream=lambda device: stream,
            get_aimdo_cast_buffer=lambda stream, device: stream,
            sync_stream=lambda device, stream: None,
        ),
        mock.patch.multiple("comfy.pinned_memory", get_pin=lambda *_, **__: None, pin_memory=lambda *_, **__: None),
        mock.patch("comfy_aimdo.torch.aimdo_to_tensor", as_tensor),
    ):
        yield


def paged_block(linear, fits):
    block = torch.nn.Sequential(linear(32, 32), linear(32, 32))
    for layer in block:
        layer.weight, layer.bias = (torch.nn.Parameter(torch.randn(shape), False) for shape in ((32, 32), 32))
        layer.comfy_cast_weights, layer._v_signature, layer._v = True, None, (Pages(fits), 0, 1 << 16)
    block[1].weight_function = [torch.neg]
    return block


@pytest.mark.parametrize("fits", [True, False], ids=["fits", "streamed"])
@pytest.mark.parametrize("has_stream", [True, False], ids=["stream", "no_stream"])
def test_weights_stay_whole_until_they_are_given_back_and_nothing_stays_pinned(ops, fits, has_stream):
    from comfyui_kiln.runtime.blocks.block import Block

    module = paged_block(ops.disable_weight_init.Linear, fits)
    expected = [module[0].weight, module[0].bias, -module[1].weight, module[1].bias]
    block, after_use = Block(module, torch.float32, CARD), []
    with card(Stream() if has_stream else None):
        block.weights.layout()
        taken = block.weights.take(after_use)
        assert list(map(torch.equal, taken, expected)) == [True] * 4
        for give_back in after_use:
            give_back()
    assert [layer._v[0].pins for layer in module] == [0, 0]
    assert all(layer._v_signature == (b"pages" if fits else None) for layer in module)
    assert block.is_current(torch.float32, CARD), (
        "what paging notes on a layer must not look like a change of the block"
    )


class Lora:
    """As ComfyUI's `LowVramPatch`, it adds to the weight that it is given, in place."""

    def __call__(self, weight):
        return weight.add_(1)

    def memory_required(self):
        return 0

    def prepare(self, *_, **__):
        pass

    clear_prepared, is_lowvram_patch = prepare, True


@pytest.mark.parametrize("fits", [True, False], ids=["fits", "streamed"])
@pytest.mark.parametrize("is_prefetched", [True, False], ids=["prefetched", "on demand"])
@pytest.mark.parametrize("is_captured", [False, True], ids=["plain layer", "layer of another pack"])
def test_a_lora_is_applied_once_however_often_kiln_looks(ops, monkeypatch, fits, is_prefetched, is_captured):
    from comfyui_kiln.runtime.blocks.block import Block

    class OtherLinear(ops.disable_weight_init.Linear):
        pass

    monkeypatch.setattr(Pages, "unpin", lambda *_: None)
    # Two devices that hold their tensors in the same memory, so that the layers can really run.
    monkeypatch.setattr(torch.Tensor, "device", property(lambda t: CARD if type(t) is torch.Tensor else CPU))
    module = paged_block(OtherLinear if is_captured else ops.disable_weight_init.Linear, fits)[:1]
    layer, rows = module[0], torch.ones(2, 32)
    layer.weight_lowvram_function, layer.seed_key, patched = Lora(), "layer", layer.weight + 1
    expected = torch.nn.functional.linear(rows, patched, layer.bias)
    with card(None):
        if is_prefetched:
            ops.cast_modules_with_vbar([layer], None, CARD, None, True)
        weights = Block(module, torch.float32, CARD).weights
        weights.layout()
        for _ in range(2):
            weights.page_in()
            with weights.looking():
                assert torch.equal(module(rows), expected), "a comparison with eager"
            with weights.looking():
                assert torch.equal(weights.take([])[0], patched), "an artifact's call"
        assert torch.equal(module(rows), expected), "the block's own call, after Kiln has given up"
