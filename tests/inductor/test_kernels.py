"""Kiln's CPU kernels against torch, in every instruction set that this processor can run."""

import dataclasses

import pytest
import torch
from torch._inductor import config
from torch.nn import functional

from comfyui_kiln.backends.attention import as_sdpa
from comfyui_kiln.backends.inductor.cpp import Compiler
from comfyui_kiln.backends.inductor.cpu.calls import COMPUTE_TYPES, STORAGE_TYPES, Kernels
from comfyui_kiln.backends.inductor.cpu.library import compile_kernels
from comfyui_kiln.backends.inductor.processor import this_processor
from comfyui_kiln.backends.inductor.settings import inductor_settings
from inductor.programs import error, weight

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 6e-3, torch.float16: 8e-4}
every_compute_type = pytest.mark.parametrize("dtype", COMPUTE_TYPES, ids=str)


@pytest.fixture(params=[("AVX2", False), ("AVX512", False), ("AVX512", True)], ids=["avx2", "avx512", "avx512_bf16"])
def kernels(request):
    vectors, has_bf16 = request.param
    here = this_processor()
    if not here.is_x86 or (vectors == "AVX512" and here.vectors != vectors) or (has_bf16 and not here.has_bf16):
        pytest.skip("this processor lacks the instructions")
    with config.patch(inductor_settings("wrapper")), Compiler() as compiler:
        return Kernels(
            compile_kernels(compiler, dataclasses.replace(here, vectors=vectors, has_bf16=has_bf16)).result()
        )


def assert_matches(actual, function, *arguments):
    exact = function(*(value.double() if isinstance(value, torch.Tensor) else value for value in arguments))
    assert actual.is_contiguous()
    assert error(actual.double(), exact) < TOLERANCE[actual.dtype]


@every_compute_type
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 37, 50), (4, 16, 33), (5, 1, 1), (13, 70, 31), (8, 300, 2100), (1600, 20, 1025)]
)
def test_linear(kernels, dtype, rows, outputs, inputs):
    operands = torch.randn(1, rows, inputs).to(dtype), weight(outputs, inputs, dtype=dtype)
    for bias in (None, weight(outputs, dtype=dtype)):
        assert_matches(kernels.linear(*operands, bias), functional.linear, *operands, bias)


@every_compute_type
@pytest.mark.parametrize(
    ("image", "filters", "stride", "padding"),
    [
        ((2, 20, 9, 7), (70, 3, 3), (1, 1), (1, 1)),
        ((1, 70, 5, 131), (3, 3, 3), (1, 1), (1, 1)),
        ((3, 16, 40, 41), (17, 3, 3), (1, 1), (0, 1)),
        ((1, 16, 1, 1), (16, 3, 3), (1, 1), (1, 1)),
        ((2, 3, 11, 70), (9, 3, 3), (1, 1), (1, 1)),
        ((2, 16, 6, 6), (8, 3, 3), (1, 1), (2, 2)),
        ((2, 1101, 9, 9), (13, 1, 1), (1, 1), (0, 0)),
        ((1, 131, 17, 16), (7, 3, 3), (2, 2), (1, 1)),
        ((1, 2, 5, 2100), (4, 2, 5), (3, 32), (3, 7)),
    ],
)
def test_convolution(kernels, dtype, image, filters, stride, padding):
    operands = torch.randn(image).to(dtype), weight(filters[0], image[1], *filters[1:], dtype=dtype)
    for bias in (None, weight(filters[0], dtype=dtype)):
        arguments = (*operands, bias, stride, padding)
        assert_matches(kernels.convolution(*arguments), functional.conv2d, *arguments)


@every_compute_type
@pytest.mark.parametrize(
    ("queries", "keys", "width", "value_width"), [(1, 1, 8, 8), (70, 77, 40, 40), (17, 301, 7, 19), (65, 97, 1100, 520)]
)
def test_attention(kernels, dtype, queries, keys, width, value_width):
    q = torch.randn(2, queries, 3, width).to(dtype).transpose(1, 2)
    k = torch.randn(2, 3, keys, width).to(dtype)
    v = torch.randn(2, 3, value_width, keys).to(dtype).transpose(2, 3)
    for scale, upcast in ((None, False), (0.05, True)):
        assert_matches(kernels.attention(q, k, v, scale, upcast), as_sdpa, q, k, v, None, scale, False)


def test_attention_survives_scores_far_beyond_the_range_of_exp(kernels):
    q, k, v = 30 * torch.randn(1, 1, 40, 16), 30 * torch.randn(1, 1, 300, 16), torch.randn(1, 1, 300, 16)
    assert error(kernels.attention(q, k, v, None, False), as_sdpa(q, k, v, None, None, False)) < 1e-3


@pytest.mark.parametrize("stored", STORAGE_TYPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_weights_are_read_in_the_type_they_are_stored_in(kernels, dtype, stored):
    image, bias = torch.randn(2, 18, 6, 18).to(dtype), weight(21, dtype=stored)
    matrix = weight(21, 18, dtype=stored)
    for rows in (image, image[0, 0, :2]):
        assert_matches(kernels.linear(rows, matrix, bias), functional.linear, rows, matrix, bias)
    for side in (1, 3):
        arguments = (image, weight(21, 18, side, side, dtype=stored), bias, (1, 1), (0, 0))
        assert_matches(kernels.convolution(*arguments), functional.conv2d, *arguments)


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_float8_value_is_read_exactly(kernels, stored):
    values = torch.arange(256, dtype=torch.uint8).view(stored).reshape(256, 1)
    read = kernels.linear(torch.ones(1, 1), values, None)
    torch.testing.assert_close(read, values.float().T, rtol=0, atol=0, equal_nan=True)


@every_compute_type
def test_nan_is_never_lost(kernels, dtype):
    clean = torch.randn(1, 16, 16, 16).to(dtype)
    spoilt = clean.clone()
    spoilt[0, 3, 4, 5] = torch.nan
    assert kernels.linear(spoilt, weight(8, 16), None)[0, 3, 4].isnan().all()
    assert kernels.convolution(spoilt, weight(8, 16, 3, 3), None, (1, 1), (1, 1))[0, :, 4, 5].isnan().all()
    assert kernels.attention(clean, spoilt, clean, None, False)[0, :, 3].isnan().all()


def test_the_number_of_threads_changes_no_bit(kernels):
    image, matrix, filters = torch.randn(2, 20, 50, 40), weight(300, 40), weight(70, 20, 3, 3)
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 7):
            torch.set_num_threads(threads)
            results.append(
                [
                    kernels.linear(image, matrix, None),
                    kernels.convolution(image, filters, None, (1, 1), (1, 1)),
                    kernels.convolution(image, filters, None, (2, 2), (1, 1)),
                    kernels.attention(image, image, image, None, False),
                ]
            )
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


def test_a_strided_operand_is_refused(kernels):
    with pytest.raises(ValueError, match="contiguous"):
        kernels.linear(torch.randn(8, 8).T, weight(8, 8), None)
