"""Eager rounds each 16-bit result, and so overflows where a fused kernel would not. Some ops tell the difference."""

import json

import pytest
import torch

from comfyui_kiln import backends
from inductor.overflowing import assert_same, inputs, observers
from inductor.programs import export

pytestmark = pytest.mark.torch_internals


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rung", range(3))
def test_an_overflow_is_seen_as_in_eager(backend_name, device, recipes, rung, dtype, tmp_path):
    if rung >= len(recipes):
        pytest.skip("the ladder is shorter")
    recipe, tensors = recipes[rung], [tensor.to(device) for tensor in inputs(dtype)]
    job = backends.Build(export(observers, tensors), tensors, recipe.name, recipe.flags, tmp_path, lambda stage: None)
    handle = json.loads(json.dumps(backends.builder(backend_name)(job)))
    with torch.inference_mode():
        assert_same(backends.backend(backend_name).load(tmp_path, handle, device)(list(tensors)), tensors)
