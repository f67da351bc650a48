"""Blocks take their weights through ComfyUI's own offloading, paging and prefetch, on stand-in pages and streams."""

import itertools

import pytest
import torch
from torch.nn.functional import linear

from card.paging import CARD, Lora, PagedCard, Stream, has_dynamic_vram
from support.comfy import import_comfyui

import_comfyui()

import comfy.ops  # noqa: E402

from comfyui_kiln.runtime.blocks.block import Block  # noqa: E402
from comfyui_kiln.runtime.blocks.fetcher import Fetcher  # noqa: E402

needs_paging = pytest.mark.skipif(not has_dynamic_vram(), reason="This ComfyUI has no dynamic VRAM.")
WIDTH, LAYERS, BLOCKS = 32, 3, 6
ROWS = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0))


class OtherLinear(comfy.ops.disable_weight_init.Linear):
    """Kiln knows no such class, and takes its weights by watching a call."""

    __module__ = "some_pack"


class Model:
    """Its artifact is a chain of products, on weights that Kiln takes."""

    def __init__(self, card, *, is_paged=True, share_that_fits=0.0, layer=comfy.ops.manual_cast.Linear):
        self.card, self.fetcher = card, Fetcher()
        self.modules = [torch.nn.Sequential(*(layer(WIDTH, WIDTH) for _ in range(LAYERS))) for _ in range(BLOCKS)]
        self.layers = list(itertools.chain(*self.modules))
        for each in self.layers:
            each.requires_grad_(False).weight.normal_(std=WIDTH**-0.5)
            each.bias.normal_()
            if is_paged:
                card.page(each)
        card.pages.room = card.pages.used * share_that_fits
        self.blocks, self.shift = [], 0.0

    def add_lora(self):
        unpatched, self.shift = self.expected(), 0.01
        assert not torch.allclose(self.expected(), unpatched, atol=1e-2)
        for layer in self.layers:
            if hasattr(layer, "_v"):
                layer.weight_lowvram_function, layer._v_signature = Lora(), None
            else:
                layer.weight_function = [Lora()]

    def expected(self):
        rows = ROWS
        for layer in self.layers:
            rows = linear(rows, layer.weight + self.shift, layer.bias)
        return rows

    def call(self, index, rows, *, fails=False, during=lambda: None):
        self.blocks = self.blocks or [Block(module, torch.float32, CARD) for module in self.modules]
        weights, after_use, result = self.blocks[index].weights, [], rows
        weights.layout()
        taken = weights.take(after_use, self.fetcher)
        during()
        for weight, bias in zip(taken[::2], taken[1::2], strict=True):
            result = linear(result, weight, bias)
        for give_back in after_use:
            give_back()
        if self.fetcher is not None:
            self.fetcher.look_ahead()
        if fails:
            weights.refill()
        weights.spent = None
        return self.modules[index](rows) if fails else result

    def step(self, call=None):
        rows = ROWS
        for index in range(BLOCKS):
            rows = (call or self.call)(index, rows)
        if self.fetcher is not None:
            self.fetcher.end_step()
        return rows

    def assert_right(self, results):
        for result in results:
            torch.testing.assert_close(result, self.expected())
        assert self.card.faults == []
        assert not any(self.card.pages.pins)
        assert not any(hasattr(layer, "_prefetch") for layer in self.layers)


WAYS = [
    pytest.param({"is_paged": False}, id="offloaded"),
    pytest.param({}, id="streamed", marks=needs_paging),
    pytest.param({"share_that_fits": 0.4}, id="partly streamed", marks=needs_paging),
    pytest.param({"share_that_fits": 1}, id="resident", marks=needs_paging),
    pytest.param({"layer": OtherLinear}, id="streamed, of another pack", marks=needs_paging),
]


@needs_paging
def test_the_stand_ins_notice_weights_that_are_held_without_care():
    model = Model(card := PagedCard())
    with card.in_use():
        early = torch.zeros(2)
        with Stream.as_context(Stream()):
            early.copy_(torch.ones(2))
        assert (early + 1).isnan().all()
        assert card.faults == []
        with Stream.as_context(Stream()):
            early.copy_(torch.ones(2))
        assert card.faults
        held = [comfy.ops.cast_bias_weight(layer, ROWS, offloadable=True)[0] for layer in model.layers[:3]]
        assert torch.equal(held[0], held[2]), "the third layer has overwritten the first"


@pytest.mark.parametrize("has_lora", [False, True], ids=["bare", "lora"])
@pytest.mark.parametrize("way", WAYS)
def test_no_weight_is_copied_on_the_compute_stream(way, has_lora):
    model = Model(card := PagedCard(), **way)
    if has_lora:
        model.add_lora()
    with card.in_use():
        results = [model.step()]
        card.weight_bytes_copied_by_compute = 0
        results += [model.step(), model.step()]
    model.assert_right(results)
    assert card.weight_bytes_copied_by_compute == 0


@pytest.mark.parametrize("way", WAYS)
def test_without_the_prefetch_setting_or_without_streams_the_weights_are_right_too(way):
    for has_streams in (True, False):
        model = Model(card := PagedCard(has_streams=has_streams), **way)
        model.fetcher = None if has_streams else Fetcher()
        model.add_lora()
        with card.in_use():
            results = [model.step(), model.step()]
        model.assert_right(results)
        assert card.weight_bytes_copied_by_compute > 0


@pytest.mark.parametrize("way", WAYS[:2])
def test_a_blocks_copies_do_not_wait_for_the_block_before_it(way):
    model = Model(card := PagedCard(), **way)
    with card.in_use():
        model.step()
        card.log.clear()
        model.step()
    runs = [list(events) for _, events in itertools.groupby(card.log, key=lambda event: event[0])]
    assert len(runs) == 2 * BLOCKS
    for products, copies in zip(runs[1::2], runs[2::2], strict=False):
        assert copies[-1][2].get(card.compute, 0) < products[0][2][card.compute]


@needs_paging
def test_the_next_blocks_copies_are_queued_by_the_end_of_a_call():
    model = Model(card := PagedCard())
    with card.in_use():
        model.step()
        model.call(0, ROWS)
        assert [kind for kind, *_ in card.log[-2 * LAYERS - 1 :]] == ["product", *["copy"] * 2 * LAYERS]
        # A check for NaN now waits for this block's kernels alone.
        _, stream, seen = card.log[-1]
        assert card.compute.seen.get(stream, 0) < seen[stream]
        model.fetcher.end_step()


@pytest.mark.parametrize("way", WAYS)
def test_other_code_may_use_any_layer_within_and_between_calls_and_memory_may_be_reclaimed(way):
    model = Model(card := PagedCard(), **way)
    model.add_lora()
    seen = []

    def call(index, rows):
        def meddle(blocks):
            card.reclaim()
            seen.extend((layer, layer(ROWS)) for block in blocks for layer in model.modules[block % BLOCKS])

        meddle([index, index + 1])
        if index == 2 and len(results) == 2:
            return model.modules[index](rows)
        return model.call(index, rows, during=lambda: meddle([index + 1]))

    results = []
    with card.in_use():
        for _ in range(3):
            results.append(model.step(call))
    model.assert_right(results)
    for layer, result in seen:
        torch.testing.assert_close(result, linear(ROWS, layer.weight + model.shift, layer.bias))


@needs_paging
def test_a_resident_block_is_pinned_in_one_request_and_follows_evictions_and_loras():
    model = Model(card := PagedCard(), share_that_fits=1)
    with card.in_use():
        results = [model.step(), model.step()]
        card.pages.faults, card.log = 0, []
        results.append(model.step())
        assert card.pages.faults == BLOCKS
        assert {kind for kind, *_ in card.log} == {"product"}
        card.reclaim()
        results += [model.step(), model.step()]
    model.assert_right(results)
    model.add_lora()
    with card.in_use():
        results = [model.step(), model.step()]
    model.assert_right(results)


@needs_paging
@pytest.mark.parametrize("fails", [False, True], ids=["compiled", "falls back to eager"])
def test_comfyuis_own_prefetch_is_used_as_it_is_and_a_lora_is_applied_once(fails):
    from comfy.model_prefetch import prefetch_queue_pop

    model = Model(card := PagedCard(), share_that_fits=0.4)
    model.add_lora()

    def call(index, rows):
        prefetch_queue_pop(queue, CARD, model.modules[index])
        rows = model.call(index, rows, fails=fails)
        if index == BLOCKS - 1:
            prefetch_queue_pop(queue, CARD, None)
        return rows

    results = []
    with card.in_use():
        for _ in range(2):
            queue, card.log, card.weight_bytes_copied_by_compute = [None, *model.modules, None], [], 0
            results.append(model.step(call))
    model.assert_right(results)
    assert card.weight_bytes_copied_by_compute == 0
    streamed = sum(layer._v_signature is None for layer in model.layers)
    assert sum(kind == "copy" for kind, *_ in card.log) == 2 * streamed * (1 + fails)
    # ComfyUI's two, and Kiln's two however many blocks were fetched again.
    assert len({stream for kind, stream, _ in card.log if kind == "copy"}) <= 2 + 2 * fails


@needs_paging
@pytest.mark.parametrize("has_lora", [False, True])
def test_paged_fp8_weights_are_widened_by_their_own_layers_one_at_a_time(has_lora):
    model = Model(PagedCard())
    for layer in model.layers:
        layer.weight = torch.nn.Parameter(layer.weight.to(torch.float8_e4m3fn), requires_grad=False)
        layer.weight_lowvram_function = Lora() if has_lora else None
    weights = Block(model.modules[0], torch.float32, CARD, packs=lambda _: True).weights
    assert (weights.layout(), len(weights.opaque_layers), weights.has_rounding_layers) == ((), LAYERS, False)
    assert len(Block(model.modules[0], torch.float32, CARD).weights.layout()) == 2 * LAYERS, "for IREE and TensorRT"


@needs_paging
def test_a_small_layer_in_the_files_dtype_keeps_its_block_on_the_quick_way():
    model = Model(card := PagedCard(), share_that_fits=1)
    small = model.modules[0][1]
    del small._v
    for name in ("weight", "bias"):
        small._parameters[name] = small._parameters[name].data.bfloat16()
    with card.in_use():
        weights, after_use = Block(model.modules[0], torch.float32, CARD).weights, []
        for _ in range(2):
            weights.layout()
            taken = weights.take(after_use, model.fetcher)
            while after_use:
                after_use.pop()()
    assert weights.are_resident and {dtype for _, dtype in weights.layout()} == {torch.float32}
    assert taken[2].dtype == torch.float32 and torch.equal(taken[2], small.weight.float())
