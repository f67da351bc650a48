"""Strassen's and Winograd's methods add unrelated values to each other, and trained models have huge ones."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from inductor.programs import weight

SIZES = (10.0, 1e2, 1e3, 1e4, 1e8)


def worst_error(actual, function, source, weights, groups):
    """Each result's error counts against the size of the products that it sums. Returns the largest root mean square
    of a group of results, each of which spans one of these sets of dimensions."""
    source, weights = source.double(), weights.double()
    errors = (actual - function(source, weights)) / function(source**2, weights**2).sqrt()
    return max(float(errors.square().mean(dimensions).sqrt().max()) for dimensions in groups)


def assert_same_non_finite(actual, expected):
    assert not expected.isfinite().all()
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=1e-4)


def channel_and_the_weights_of_its_partner(rows, matrix, size):
    rows[:, 5] *= size
    matrix[:, 256 + 5] *= size / 100


def channel_with_small_weights(rows, matrix, size):
    rows[:, 300] *= size
    matrix[:, 300] /= size


def weights_of_a_small_channel(rows, matrix, size):
    channel_with_small_weights(rows, matrix, 1 / size)


def one_output(rows, matrix, size):
    matrix[600] *= size


def one_weight(rows, matrix, size):
    matrix[3, 400] *= size


def one_token(rows, matrix, size):
    rows[17] *= size


def one_value_that_no_weight_reads(rows, matrix, size):
    rows[200, 9] = 30 * size
    matrix[:, 9] = 0


@pytest.mark.parametrize(
    "outlier",
    [
        channel_and_the_weights_of_its_partner,
        channel_with_small_weights,
        weights_of_a_small_channel,
        one_output,
        one_weight,
        one_token,
        one_value_that_no_weight_reads,
    ],
)
def test_each_token_and_each_output_of_a_large_layer_stays_exact(kernels, outlier):
    for size in SIZES:
        rows, matrix = torch.randn(257, 512), weight(1024, 512)
        outlier(rows, matrix, size)
        error = worst_error(kernels.linear(rows, matrix, None), functional.linear, rows, matrix, [0, 1])
        assert error < 2e-5, size


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("side", [0, 1], ids=["token", "weight"])
def test_a_large_layer_is_not_finite_just_where_torch_is_not(kernels, side, poison):
    operands = torch.randn(256, 512), weight(1024, 512), weight(1024)
    operands[0][1::2] = 0
    operands[side][130, 7] = poison
    assert_same_non_finite(kernels.linear(*operands), functional.linear(*operands))


def one_pixel(image, filters, size):
    image[1, :, 6, 9] *= size


def one_value(image, filters, size):
    image[0, 70, 12, 4] = size


def the_last_pixel(image, filters, size):
    image[:, :, -1, -1] *= size


def scattered_pixels(image, filters, size):
    image *= torch.where(torch.rand(image.shape[2:]) < 0.15, size, 1)


def all_but_a_hole(image, filters, size):
    image[:, :, 4:7, 8:11] /= size


def one_channel(image, filters, size):
    image[:, 3] *= size


def one_tap(image, filters, size):
    """It meets only padding in the first row and column."""
    filters[:, :, 0, 0] *= size


def one_pixel_beside_a_huge_output(image, filters, size):
    one_pixel(image, filters, size)
    image[:, 0] = torch.randn_like(image[:, 0])
    filters[::8, 0] *= 100 * size


@pytest.mark.parametrize("padding", [(1, 1), (0, 1)])
@pytest.mark.parametrize(
    "outlier",
    [
        one_pixel,
        one_value,
        the_last_pixel,
        scattered_pixels,
        all_but_a_hole,
        one_channel,
        one_tap,
        one_pixel_beside_a_huge_output,
    ],
)
def test_each_pixel_of_a_convolution_stays_exact(kernels, outlier, padding):
    for size in SIZES:
        image, filters = torch.randn(2, 72, 18, 23), weight(80, 72, 3, 3)
        outlier(image, filters, size)
        actual = kernels.convolution(image, filters, None, (1, 1), padding)
        assert worst_error(actual, partial(functional.conv2d, padding=padding), image, filters, [1, (2, 3)]) < 5e-5, (
            size
        )


def test_an_outlier_that_one_filter_reads_stays_within_its_reach(kernels):
    for size in SIZES:
        image, filters = torch.randn(1, 32, 12, 12), weight(32, 32, 3, 3)
        image[0, 0] = 0
        filters[1:, 0] = 0
        filters[5] *= 1e6
        exact = functional.conv2d(image.double(), filters.double(), None, 1, 1)
        image[0, 0, 5, 6] = 30 * size
        wrong_by = (kernels.convolution(image, filters, None, (1, 1), (1, 1)) - exact)[0, 0]
        wrong_by[4:7, 5:8] = 0
        assert wrong_by.abs().max() < 2e-4, size


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("side", [0, 1], ids=["pixel", "weight"])
def test_a_convolution_is_not_finite_just_where_torch_is_not(kernels, side, poison):
    operands = torch.randn(2, 20, 11, 10), weight(20, 20, 3, 3), weight(20)
    operands[side][1, 17, 2, 2] = poison
    arguments = (*operands, (1, 1), (0, 0))
    assert_same_non_finite(kernels.convolution(*arguments), functional.conv2d(*arguments))


def test_a_convolution_overflows_no_sooner_than_torch(kernels):
    image, filters = 1e37 * torch.randn(1, 16, 8, 8), weight(16, 16, 3, 3)
    actual = kernels.convolution(image, filters, None, (1, 1), (0, 0))
    assert worst_error(actual, functional.conv2d, image, filters, [1]) < 1e-5


def test_what_is_redone_does_not_depend_on_the_threads(kernels):
    image, filters = torch.randn(1, 16, 40, 40), weight(16, 16, 3, 3)
    rows, matrix = torch.randn(300, 512), weight(1056, 512)
    scattered_pixels(image, filters, 100)
    one_value_that_no_weight_reads(rows, matrix, 300)
    one_output(rows, matrix, 1e4)
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 7):
            torch.set_num_threads(threads)
            convolved = kernels.convolution(image, filters, None, (1, 1), (1, 1))
            results.append([convolved, kernels.linear(rows, matrix, None)])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
