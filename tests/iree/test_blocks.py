"""ComfyUI's own blocks on the CPU, and builds for cards that are not here."""

import pytest
import torch

from comfyui_kiln.backends.ops.attention import attention
from comfyui_kiln.worker.stand_ins import StandIns
from support.blocks import with_weights_as_inputs

FAST_FLAGS = ["--iree-opt-level=O3", "--iree-opt-data-tiling", "--iree-llvmcpu-enable-ukernels=all"]


@pytest.fixture
def layers(comfyui):
    # Before the stand-ins, which a module imported later would keep.
    import comfy.ldm.modules.diffusionmodules.openaimodel
    import comfy.ops

    with StandIns().installed(), torch.no_grad():
        yield comfy.ops.manual_cast


def as_function(block, activations):
    """The block as a function of its inputs and then its weights, and examples of both."""
    function, shapes = with_weights_as_inputs(block)
    return function, [*activations, *(torch.randn(shape) / shape[1:].numel() ** 0.5 for shape in shapes)]


def assert_right(program, function, tensors):
    (output,), (expected,) = program(list(tensors)), function(*tensors)
    assert (output - expected).norm() / (expected - tensors[0]).norm() < 1e-4


def test_a_res_block_with_symbolic_sizes(attempt, layers):
    """With IREE's aggressive fusion this one writes out of bounds."""
    from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock

    block = ResBlock(64, 1280, 0, operations=layers)
    function, tensors = as_function(block, [torch.randn(2, 64, 12, 12), torch.randn(2, 1280)])
    program = attempt.program(function, tensors, symbolic=[[0, 2, 3], [0]])
    assert_right(program, function, tensors)
    assert_right(program, function, [torch.randn(3, 64, 7, 19), torch.randn(3, 1280), *tensors[2:]])


def test_a_video_vaes_zero_frames(attempt):
    def function(frames, earlier, filters):
        padded = torch.cat([torch.zeros_like(earlier), earlier, frames], 2)
        return (torch.nn.functional.conv3d(padded, filters, padding=(0, 1, 1)),)

    tensors = [torch.randn(1, 16, 2, 4, 4), torch.randn(1, 16, 1, 4, 4), torch.randn(8, 16, 3, 3, 3) / 20]
    torch.testing.assert_close(tuple(attempt.program(function, tensors)(list(tensors))), function(*tensors))


def test_a_video_vaes_resampling_with_symbolic_sizes(attempt):
    def function(frames):
        return (torch.nn.functional.interpolate(frames, scale_factor=2.0, mode="nearest-exact"),)

    program = attempt.program(function, [torch.randn(2, 3, 4, 5)], symbolic=[[2]])
    frames = torch.randn(2, 3, 7, 5)
    torch.testing.assert_close(tuple(program([frames])), function(frames))


def test_an_sdxl_block_builds_with_the_fastest_flags(attempt, layers):
    """They are known to overflow the stack in a layer norm of this width, unless it is decomposed as Kiln does."""
    from comfy.ldm.modules.attention import BasicTransformerBlock

    block = BasicTransformerBlock(1280, 20, 64, context_dim=64, operations=layers)
    function, tensors = as_function(block, [torch.randn(2, 64, 1280), torch.randn(2, 77, 64)])
    assert_right(attempt.program(function, tensors, flags=FAST_FLAGS), function, tensors)


@pytest.mark.parametrize(
    ("target", "dtype", "machine_code"),
    [
        ("gfx942", torch.bfloat16, b"-amd-amdhsa-"),
        ("sm_86", torch.float16, b".target sm_86"),
        ("vulkan", torch.float16, b"\x03\x02\x23\x07"),  # SPIR-V's magic number
    ],
    ids=["gfx942", "sm_86", "vulkan"],
)
def test_attention_cross_compiles(attempt, target, dtype, machine_code):
    def attend(x, weight):
        heads = torch.nn.functional.linear(x, weight).unflatten(-1, (2, 64)).transpose(1, 2)
        return (attention(heads, heads, heads, None, None, False),)

    tensors = [torch.randn(1, 128, 128, dtype=dtype), torch.randn(128, 128, dtype=dtype)]
    handle = attempt.build(attend, tensors, target=target)
    assert machine_code in (attempt.folder / handle["module"]).read_bytes()
