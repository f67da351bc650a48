"""Whole GPU artifacts of ComfyUI's blocks, on the simulated card."""

from dataclasses import replace

import pytest
import torch
from torch.fx.experimental import _config as symbolic_config

from card import blocks
from card.device import ARCHITECTURES, Card
from comfyui_kiln.contract.sizes import sizes_fit
from comfyui_kiln.worker.size_guards import size_guards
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


@pytest.mark.parametrize(
    ("make", "varying"),
    [
        (blocks.unet_res, ((0, 2, 3), (0,))),
        pytest.param(blocks.unet_transformer, ((0, 2, 3), (0, 1)), marks=pytest.mark.slow),
    ],
    ids=["unet_res", "unet_transformer"],
)
def test_code_for_any_batch_is_right_wherever_its_guards_hold(card, make, varying):
    block = replace(make(varying=varying), name=None)
    with symbolic_config.patch(backed_size_oblivious=True):
        program = card.load(block)
    guards = size_guards(card.build(block).program, [tensor.shape for tensor in block.tensors[:2]], least=1)
    others = [make(batch=batch, height=4, width=6) for batch in (1, 3)]
    fitting = [other for other in others if sizes_fit(guards, [tensor.shape for tensor in other.tensors[:2]])]
    assert others[1] in fitting
    for other in fitting:
        (result,), _ = card.run(program, other.tensors)
        (expected,), _ = card.run(other.eager, other.tensors)
        assert error(result, expected) < 1e-5
