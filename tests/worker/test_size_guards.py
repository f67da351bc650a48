import json

import pytest
import torch

from comfyui_kiln.contract.sizes import sizes_fit
from comfyui_kiln.worker.size_guards import size_guards
from comfyui_kiln.worker.trace import Function

pytestmark = pytest.mark.torch_internals

SHAPES = [[2, 12, 8], [2, 5, 8], [2, 17]]


def branching(x, text, positions):
    tokens = torch.cat([text, x], dim=1) @ torch.ones(8, 4) + positions[..., None]
    return (tokens * 2 if x.shape[1] % 4 == 0 and text.shape[1] < 100 else tokens,)


@pytest.fixture(scope="module")
def conditions():
    inputs = tuple(map(torch.randn, SHAPES))
    dynamic = torch.export.ShapesCollection()
    for tensor in inputs:
        dynamic[tensor] = dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO)
    program = torch.export.export(Function(branching), inputs, dynamic_shapes=dynamic, strict=False)
    return json.loads(json.dumps(size_guards(program, SHAPES)))


@pytest.mark.parametrize(
    ("shapes", "fits"),
    [
        (SHAPES, True),
        ([[3, 40, 8], [3, 9, 8], [3, 49]], True),
        pytest.param([[3, 12, 8], [2, 5, 8], [2, 17]], False, id="batches differ"),
        pytest.param([[2, 12, 8], [2, 5, 8], [2, 18]], False, id="not the sum"),
        pytest.param([[2, 13, 8], [2, 5, 8], [2, 18]], False, id="the other branch"),
        pytest.param([[2, 12, 8], [2, 100, 8], [2, 112]], False, id="past the range"),
        pytest.param([[2, 12, 9], [2, 5, 9], [2, 17]], False, id="fixed by a matrix"),
        pytest.param([[1, 12, 8], [1, 5, 8], [1, 17]], False, id="a size of one"),
    ],
)
def test_what_the_trace_assumed_is_checked(conditions, shapes, fits):
    assert sizes_fit(conditions, shapes) == fits
