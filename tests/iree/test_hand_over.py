"""How tensors reach an artifact and come back."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from comfyui_kiln import backends
from comfyui_kiln.backends.iree.dlpack import Describer
from comfyui_kiln.backends.ops.attention import as_sdpa, attention


def block(x, weight):
    y = torch.nn.functional.linear(x, weight).relu()
    return y, y.clone(), x.clone(), torch.cat([x, x[1:]]) > 0


def inputs(tokens=20):
    return [torch.randn(tokens, 32), torch.randn(16, 32)]


@pytest.fixture(scope="module")
def program(new_attempt):
    return new_attempt().program(block, inputs(), symbolic=[[0]])


def test_outputs_have_their_own_memory_and_sizes_that_follow_the_inputs(program):
    tensors = inputs(tokens=33)
    outputs = program(list(tensors))
    torch.testing.assert_close(outputs, list(block(*tensors)))
    assert len({tensor.data_ptr() for tensor in (*tensors, *outputs)}) == 6


def test_a_weight_may_lie_at_any_address(program):
    x, weight = inputs()
    shifted = torch.empty(weight.numel() + 1)[1:].view_as(weight).copy_(weight)
    torch.testing.assert_close(program([x, torch.nn.Parameter(shifted)]), list(block(x, weight)))


def test_an_aligned_weight_is_not_copied(program, monkeypatch):
    lent, capsule = [], Describer.capsule
    monkeypatch.setattr(Describer, "capsule", lambda self, *span: lent.append(span[0]) or capsule(self, *span))
    tensors = inputs()
    outputs = program(list(tensors))
    assert {tensor.data_ptr() for tensor in (*tensors, *outputs)} <= set(lent)


def test_no_weight_outlives_the_call(program):
    tensors = inputs()
    storage = StorageWeakRef(tensors[1].untyped_storage())
    program(tensors)
    del tensors
    gc.collect()
    assert storage.expired()


def test_the_workspace_is_reported(program):
    program(inputs(tokens=5000))
    assert backends.backend("iree").workspace_bytes(torch.device("cpu")) >= 5000 * 16 * 4


def test_a_wrong_size_is_an_error(program):
    with pytest.raises(ValueError, match="mismatch"):
        program([torch.randn(20, 32), torch.randn(16, 16)])


def test_a_vulkan_artifact_runs(attempt):
    import iree.runtime

    try:
        iree.runtime.get_driver("vulkan").create_default_device()
    except (RuntimeError, ValueError) as reason:
        pytest.skip(f"no Vulkan device: {reason}")
    tensors = [*(torch.randn(1, 2, 8, 8, dtype=torch.float16) for _ in "qkv"), torch.rand(8, 8) > 0.3]
    program = attempt.program(lambda *qkv: (attention(*qkv, None, False),), tensors, target="vulkan")
    torch.testing.assert_close(program(list(tensors)), [as_sdpa(*tensors, None, True)], rtol=2e-3, atol=2e-3)
