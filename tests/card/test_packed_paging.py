"""Quantised layers give their packed weights through ComfyUI's own paging, with each LoRA applied once."""

import dataclasses
import json

import pytest
import torch

from card.paging import CARD, Lora, PagedCard, has_dynamic_vram
from support.comfy import import_comfyui

import_comfyui()

import comfy.ops  # noqa: E402

from comfyui_kiln.contract import Uncompilable  # noqa: E402
from comfyui_kiln.runtime.blocks.block import Block  # noqa: E402
from comfyui_kiln.runtime.blocks.fetcher import Fetcher  # noqa: E402
from comfyui_kiln.worker.skeleton import Skeleton  # noqa: E402
from comfyui_kiln.worker.stand_ins import StandIns  # noqa: E402
from inductor.programs import error  # noqa: E402

pytestmark = pytest.mark.skipif(not has_dynamic_vram(), reason="This ComfyUI has no dynamic VRAM.")

WIDTH = 32
ROWS = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0))


def quantised_block(name):
    operations = comfy.ops.mixed_precision_ops(compute_dtype=torch.float32, full_precision_mm=name != "int8_tensorwise")
    layers = [operations.Linear(WIDTH, WIDTH, device="cpu") for _ in range(2)]
    random = torch.Generator().manual_seed(0)
    for layer in layers:
        values = (torch.randn(WIDTH, WIDTH, generator=random) * 30).round().clamp(-127, 127)
        notes = torch.tensor(list(json.dumps({"format": name}).encode()), dtype=torch.uint8)
        stored = values.to(torch.int8 if name == "int8_tensorwise" else torch.float8_e4m3fn)
        bias = torch.randn(WIDTH, generator=random)
        layer.load_state_dict(
            {"weight": stored, "weight_scale": torch.tensor(0.002), "bias": bias, "comfy_quant": notes}
        )
    return torch.nn.Sequential(*layers).requires_grad_(False)


def three_steps(name, fits, has_lora, *, through_kiln):
    """The results, and whether the last took packed weights."""
    module, card, fetcher, results, block = quantised_block(name), PagedCard(), Fetcher(), [], None
    card.page(module)
    card.pages.room = card.pages.used * fits
    for layer in module if has_lora else ():
        layer.weight_lowvram_function = Lora()
    with card.in_use(), torch.no_grad():
        for _ in range(3):
            if not through_kiln:
                results.append(module(ROWS))
                continue
            if block is None or not block.is_current(torch.float32, CARD):
                block = Block(module, torch.float32, CARD, packs=lambda _: True)
            skeleton, after_use = Skeleton(json.loads(json.dumps(block.skeleton)), CARD), []
            block.weights.layout()
            skeleton.bind(block.weights.take(after_use, fetcher))
            with StandIns().installed():
                results.append(skeleton.module(ROWS))
            for give_back in after_use:
                give_back()
            fetcher.look_ahead()
            block.weights.spent = None
            fetcher.end_step()
    assert card.faults == []
    assert not any(card.pages.pins)
    return results, bool(block and block.weights.packed)


@pytest.mark.parametrize("fits", [0, 1], ids=["streamed", "resident"])
@pytest.mark.parametrize(("name", "stays_packed"), [("int8_tensorwise", True), ("float8_e4m3fn", False)])
def test_they_give_eagers_result(name, stays_packed, fits):
    expected = {has_lora: three_steps(name, fits, has_lora, through_kiln=False)[0] for has_lora in (False, True)}
    assert error(expected[True][-1], expected[False][-1]) > 0.02
    for has_lora, wanted in expected.items():
        results, is_packed = three_steps(name, fits, has_lora, through_kiln=True)
        assert is_packed == (stays_packed or not has_lora)
        # Examining an unpacked layer uses up the one exact result that ComfyUI gives before it rounds a LoRA in.
        assert max(map(error, results[1:], wanted[1:])) < 1e-4


@pytest.mark.parametrize("name", ["int8_tensorwise", "float8_e4m3fn"])
def test_a_weight_whose_bytes_were_rearranged_on_its_pages_is_not_taken(name):
    """Newer comfy-kitchen does that in place, and notes it in a field that older ones lack."""
    module, card = quantised_block(name), PagedCard()
    card.page(module)
    with card.in_use(), torch.no_grad():
        weights, after_use = Block(module, torch.float32, CARD, packs=lambda _: True).weights, []
        weights.layout()
        assert weights.take(after_use, Fetcher()) and len(weights.packed) == 2
        params = module[0]._v_weight._params
        newer = dataclasses.make_dataclass("Params", [("swizzled", bool, False)], bases=(type(params),), frozen=True)
        module[0]._v_weight._params = newer(**vars(params), swizzled=True)
        with pytest.raises(Uncompilable, match="another form"):
            weights.take(after_use, Fetcher())
