"""Whole GPU artifacts of ComfyUI's blocks, on the simulated card."""

import pytest

from card import blocks
from card.device import ARCHITECTURES, Card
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
