"""An image of one pixel, or of one channel, is contiguous in both memory formats."""

import pytest
import torch
from torch import nn
from torch.nn import functional


@pytest.mark.parametrize("shape", [(1, 8, 1, 1), (2, 1, 4, 4)])
def test_a_convolution_in_an_artifact_gets_the_strides_that_it_was_traced_with(comfyui, shape):
    from comfyui_kiln.runtime.blocks.call import Call, as_program_inputs

    image = torch.randn(shape).clone(memory_format=torch.channels_last)
    filters = torch.randn(shape[1], 4, 4, 4)
    assert image.is_contiguous() and not functional.conv_transpose2d(image, filters).is_contiguous()
    (given,) = as_program_inputs(Call(nn.Sequential, (image,), {}).tensors_on_device(), [])
    assert torch.equal(given, image) and functional.conv_transpose2d(given, filters).is_contiguous()
