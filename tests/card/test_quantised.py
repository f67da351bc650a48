"""Quantised layers on the simulated card."""

import pytest
import torch
from torch.nn import functional

from card import blocks
from card.device import ARCHITECTURES, Card
from comfyui_kiln.backends.ops import int8_choice
from comfyui_kiln.backends.ops.int8 import GROUPS, int8_linear, quantise_rows
from comfyui_kiln.backends.ops.packed_linear import packed_linear
from comfyui_kiln.worker.packed_layer import _in_fp8
from inductor.programs import PACKINGS, error, packed_weight, weight

pytestmark = pytest.mark.torch_internals


def on_cards(*names, usual):
    marks = {name: [] if name == usual else [pytest.mark.slow] for name in names}
    return pytest.mark.parametrize("architecture", [pytest.param(name, marks=marks[name]) for name in names])


@pytest.fixture(autouse=True)
def _without_kitchen(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(int8_choice, "kitchen_product", lambda: None)


def int8_layers(groups, width, rows=150):
    def function(source, bias, *weights):
        normed = functional.layer_norm(source, (width,))
        layers = zip(weights[::2], weights[1::2], groups, strict=True)
        return [int8_linear(normed, values, scales, bias if group else None, group) for values, scales, group in layers]

    weights = [part for group in groups for part in quantise_rows(weight(136, width), group)]
    tensors = [torch.randn(1, rows, width), weight(136), *weights]
    return blocks.Block(function, tensors, [(1,), *[()] * len(tensors[1:])], f"int8 {groups} {width}")


def worst_error(card, program, block):
    results, _ = card.run(program, block.tensors)
    return max(error(*pair) for pair in zip(results, block.function(*block.tensors), strict=True))


@on_cards(*ARCHITECTURES, usual="sm_86")
@pytest.mark.parametrize(
    ("groups", "width"),
    [
        ((0, 256), 256),
        pytest.param(GROUPS[1:], 1088, marks=pytest.mark.slow),
        pytest.param((16,), 48, marks=pytest.mark.slow),
    ],
)
def test_int8_kernels_give_the_references_values(architecture, groups, width):
    with Card(architecture) as card:
        program = card.load(int8_layers(groups, width))
        # A value that lies between two integers may be rounded either way.
        assert worst_error(card, program, int8_layers(groups, width, rows=131)) < 1e-3
    assert sum(launch[0].startswith("product") for launch in card.log) == len(groups)


@pytest.mark.parametrize(("their_ms", "factor", "is_taken"), [(-1, 1, True), (1, 1, False), (-1, 2, False)])
def test_kitchens_product_is_used_where_it_is_right_and_faster(monkeypatch, their_ms, factor, is_taken):
    calls, block = [], int8_layers((0, 256), 256, rows=3)
    with Card("sm_86") as card:

        def product(rows, values, scales, bias, dtype, *, convrot, convrot_groupsize):
            calls.append(rows)
            card.attention._now += their_ms
            return factor * int8_linear(rows, values, scales, bias, convrot_groupsize)

        monkeypatch.setattr(int8_choice, "kitchen_product", lambda: product)
        program = card.load(block)
        card.run(program, block.tensors)
        assert calls
        calls.clear()
        assert worst_error(card, program, block) < 1e-3
    assert len(calls) == is_taken


@on_cards(*ARCHITECTURES, usual="sm_86")
@pytest.mark.parametrize("packings", [("e4m3", "Q4_K"), pytest.param(PACKINGS, marks=pytest.mark.slow)], ids=len)
def test_a_weight_is_unpacked_in_one_pass(architecture, packings):
    def function(source, scale, *weights):
        return [
            packed_linear(source, rows, scale if name.startswith("e") else None, None, name)
            for rows, name in zip(weights, packings, strict=True)
        ]

    weights = [packed_weight(8 + 8 * at, 512, name)[0] for at, name in enumerate(packings)]
    block = blocks.Block(function, [torch.randn(5, 512), torch.tensor(0.01), *weights])
    with Card(architecture) as card:
        # A fused kernel leaves out the roundings to fp16 between its steps.
        assert worst_error(card, card.load(block), block) < 1e-3
    # Q4_K and Q5_K take a small kernel more, for their scales.
    assert len(card.log) <= len(packings) + sum(name in ("Q4_K", "Q5_K") for name in packings)


@pytest.mark.slow
def test_an_input_is_rounded_to_fp8_by_the_kernel_that_makes_it(card):
    def function(source, values, scale, input_scale):
        return [_in_fp8(functional.silu(source), values, scale, input_scale, None)]

    tensors = [torch.randn(32, 64), torch.randn(48, 64).to(torch.float8_e4m3fn), torch.tensor(0.1), torch.tensor(0.02)]
    block = blocks.Block(function, tensors)
    assert worst_error(card, card.load(block), block) < 1e-2
    assert len(card.log) == 1


@pytest.mark.slow
def test_an_int8_block_moves_fewer_bytes_than_one_in_bf16():
    from card.table import CASES, measure

    moved = [measure(case)[1].bytes_moved for case in CASES if case.startswith("Flux")]
    assert moved[1] < moved[0]
