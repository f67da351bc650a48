"""Kiln's CPU kernels, on sizes that leave every kind of tile partly filled."""

import pytest
import torch
from torch.nn import functional

from comfyui_kiln.backends.ops.attention import as_sdpa, attention


def assert_matches(program, function, inputs):
    exact = [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]
    for output, expected in zip(program(list(inputs)), function(*exact), strict=True):
        torch.testing.assert_close(output, expected.float(), rtol=1e-4, atol=1e-4)


def test_attention_with_masks_and_unseen_lengths(attempt):
    def attend(op, q, k, v, allowed, bias):
        return op(q, k, v, None, None, False), op(q, k, v, allowed, 0.3, True), op(q, k, v, bias, None, False)

    def inputs(tokens, keys):
        allowed = torch.rand(tokens, keys) > 0.5
        allowed[0] = False
        allowed[1, :-1] = False
        q, k, v = torch.randn(2, 3, tokens, 40), torch.randn(2, 3, keys, 40) * 3, torch.randn(2, 3, keys, 22)
        return [q, k, v, allowed, torch.randn(2, 1, keys)]

    symbolic = [[2], [2], [2], [0, 1], [2]]
    program = attempt.program(lambda *tensors: attend(attention, *tensors), inputs(70, 77), symbolic=symbolic)
    for lengths in [(70, 77), (2, 3), (128, 192), (131, 293)]:
        assert_matches(program, lambda *tensors: attend(as_sdpa, *tensors), inputs(*lengths))

    poisoned = inputs(70, 77)
    poisoned[1][0, 0, 5, 0] = torch.nan
    assert program(poisoned)[0][0, :, 0].isnan().all()


def test_linear_layers(attempt):
    def layers(x, few, weight, bias, odd):
        linear = functional.linear
        return linear(x, weight, bias), linear(x, weight), linear(few, weight, bias), linear(x, odd)

    def inputs(batch, tokens):
        weights = [torch.randn(400, 272) / 16, torch.randn(400), torch.randn(5, 272) / 16]
        return [torch.randn(batch, tokens, 272), torch.randn(batch, 272), *weights]

    program = attempt.program(layers, inputs(2, 35), symbolic=[[0, 1], [0]])
    for sizes in [(2, 35), (2, 2), (4, 32), (17, 9)]:
        assert_matches(program, layers, inputs(*sizes))


def test_convolutions_and_group_norm(attempt):
    def layers(x, clip, weight, bias, gain, patches):
        return (
            functional.conv2d(functional.group_norm(x, 3, gain, gain), weight, bias, padding=1),
            functional.conv2d(x, weight, stride=2, padding=(1, 0)),
            functional.conv2d(functional.interpolate(x, scale_factor=2.0), weight, padding=(0, 1)),
            functional.conv3d(clip, patches, bias, stride=(1, 2, 2)),
        )

    def inputs(batch, height, width):
        weights = [torch.randn(7, 33, 3, 3) / 16, torch.randn(7), torch.randn(33), torch.randn(7, 4, 1, 2, 2)]
        return [torch.randn(batch, 33, height, width) + 5, torch.randn(batch, 4, 3, height, width), *weights]

    program = attempt.program(layers, inputs(2, 9, 11), symbolic=[[0, 2, 3], [0, 3, 4]])
    for sizes in [(2, 9, 11), (3, 8, 8), (2, 5, 70)]:
        assert_matches(program, layers, inputs(*sizes))


@pytest.mark.parametrize("recipe", ["kernels", "plain"])
def test_weights_stored_in_other_dtypes(attempt, recipe):
    def layers(x, *weights):
        return tuple(functional.linear(x, weight.to(x.dtype)) for weight in weights)

    dtypes = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16, torch.int8
    inputs = [torch.randn(20, 32), *((torch.randn(16, 32) * 2).to(dtype) for dtype in dtypes)]
    assert_matches(attempt.program(layers, inputs, recipe=recipe), layers, inputs)
