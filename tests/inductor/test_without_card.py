"""The CUDA `wrapper` recipe for a card that is only described. Nothing of torch is pretended by these tests."""

import subprocess

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from comfyui_kiln import backends
from comfyui_kiln.backends.described_card import answering_for
from comfyui_kiln.contract.card import TARGETS, typical_card
from inductor.programs import BACKEND, CPU, export

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.torch_internals,
    pytest.mark.skipif(torch.version.cuda is None, reason="this torch has no CUDA support"),
]
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(
    "target", [each if each == "sm_89" else pytest.param(each, marks=pytest.mark.slow) for each in TARGETS]
)
def test_a_target_gets_cubins_of_its_own_architecture(tmp_path, target):
    with FakeTensorMode():
        inputs = [torch.empty(300, 72, dtype=torch.float16 if target == "sm_75" else torch.bfloat16, device=CUDA)]
    program = export(lambda x: [functional.layer_norm(x, (72,))], inputs)
    (recipe,) = BACKEND.recipes(CPU, target)
    job = backends.Build(program, inputs, recipe.name, recipe.flags, tmp_path, lambda stage: None, target)
    backends.builder("inductor")(job)
    (cubin,) = tmp_path.glob("*.cubin")
    assert f"sm_{target[3:]}" in subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True
    )


def test_constants_are_not_computed_on_the_card(tmp_path):
    """Flux's blocks end with this op in fp16."""
    with FakeTensorMode():
        inputs = [torch.empty(300, dtype=torch.float16, device=CUDA)]
    program = export(lambda x: [torch.nan_to_num(x, nan=0.0, posinf=65504, neginf=-65504)], inputs)
    job = backends.Build(program, inputs, "wrapper", (), tmp_path, lambda stage: None, "sm_89")
    assert backends.builder("inductor")(job)["binaries"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_convolution_keeps_channels_last_as_cudnn_does(dtype):
    with answering_for(typical_card("sm_89"), 0), FakeTensorMode():
        image = torch.empty(2, 8, 16, 16, dtype=dtype, device=CUDA, memory_format=torch.channels_last)
        result = functional.conv2d(image, torch.empty(8, 8, 3, 3, dtype=dtype, device=CUDA))
    assert result.is_contiguous(memory_format=torch.channels_last)


def test_the_key_for_a_target_is_that_of_a_machine_with_such_a_card():
    with answering_for({**typical_card("sm_89"), "multi_processor_count": 24}, 0):
        on_the_card = BACKEND.key_parts(CUDA)
    assert on_the_card == BACKEND.key_parts(CPU, "sm_89") != BACKEND.key_parts(CPU, "sm_86")
