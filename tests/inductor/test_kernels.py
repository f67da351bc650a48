"""Kiln's CPU kernels against torch, in every instruction set that this processor can run."""

import pytest
import torch
from torch.nn import functional

from comfyui_kiln.backends.inductor.cpu import calls
from comfyui_kiln.backends.inductor.cpu.calls import COMPUTE_TYPES, STORAGE_TYPES
from comfyui_kiln.backends.inductor.pool import Pool
from comfyui_kiln.backends.ops.attention import as_sdpa
from comfyui_kiln.backends.ops.int8 import GROUPS, as_aten, quantise_rows
from comfyui_kiln.backends.ops.packed_linear import packed_linear
from inductor.programs import PACKINGS, error, packed_weight, weight

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 6e-3, torch.float16: 8e-4}
every_compute_type = pytest.mark.parametrize("dtype", COMPUTE_TYPES, ids=str)


def assert_matches(actual, function, *arguments):
    exact = function(*(value.double() if isinstance(value, torch.Tensor) else value for value in arguments))
    assert actual.is_contiguous()
    assert error(actual.double(), exact) < TOLERANCE[actual.dtype]


# Large enough for Strassen's method: with an odd row, in two bands, and with depth blocks of two sizes.
LARGE = [(257, 1056, 1024), (1539, 1024, 1024), (256, 1024, 2080)]


@every_compute_type
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 37, 50), (4, 16, 33), (5, 1, 1), (13, 70, 31), (8, 300, 2100), (1600, 20, 1025), (256, 1040, 520), *LARGE],
)
def test_linear(kernels, dtype, rows, outputs, inputs):
    operands = torch.randn(1, rows, inputs).to(dtype), weight(outputs, inputs, dtype=dtype)
    for bias in (None, weight(outputs, dtype=dtype)):
        assert_matches(kernels.linear(*operands, bias), functional.linear, *operands, bias)


def test_no_token_of_a_large_layer_spoils_another(kernels):
    """Strassen's method adds rows to each other, and trained models have tokens and channels with huge values."""
    rows, matrix = torch.randn(256, 512) * 10.0 ** torch.randint(-12, 12, (256, 1)), weight(1024, 512)
    rows[:, 7] *= 1000
    matrix[:, 7] /= 1000
    rows[0], rows[1, 3], rows[130, 500] = 0, torch.nan, torch.inf
    result, exact = kernels.linear(rows, matrix, None), rows.double() @ matrix.double().T
    assert not result[0].any()
    assert not result[[1, 130]].isfinite().any()
    errors = (result - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors[2:130].max() < 1e-5
    assert errors[131:].max() < 1e-5


@every_compute_type
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 1, 1), (13, 70, 31), (8, 300, 4200), (1600, 20, 2049), (7, 64, 128), *LARGE]
)
def test_int8_linear_is_the_aten_form(kernels, dtype, rows, outputs, inputs):
    source = (torch.randn(1, rows, inputs) * torch.randn(rows, 1).exp()).to(dtype)
    values, scales = quantise_rows(weight(outputs, inputs))
    for rest in ((scales, None, 0), (scales[:1], weight(outputs, dtype=dtype), 0)):
        assert error(kernels.int8_linear(source, values, *rest), as_aten(source, values, *rest)) < TOLERANCE[dtype] / 20


@pytest.mark.parametrize("group", GROUPS)
def test_int8_linear_rotates_its_input(kernels, group):
    source, matrix = torch.randn(9, 3 * group), weight(21, 3 * group)
    source[:, 5] *= 30
    operands = source, *quantise_rows(matrix, group), None, group
    # A value that lies between two integers may be rounded either way.
    assert error(kernels.int8_linear(*operands), as_aten(*operands)) < 1e-3
    assert error(kernels.int8_linear(*operands), source @ matrix.T) < 2e-2


def test_int8_linear_at_the_extremes(kernels):
    """Sums of the shifted weights pass 2**31 here."""
    rows = torch.tensor([1.0, -1.0, 0.0, 1e-42])[:, None].repeat(1, 70_000)
    torch.testing.assert_close(kernels.int8_linear(rows, *quantise_rows(rows), None, 0), rows @ rows.T)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(("place", "width", "group"), [(0, 100, 0), (99, 100, 0), (70, 128, 64)])
def test_int8_linear_hides_nothing_that_is_not_finite(kernels, poison, place, width, group):
    rows, matrix = torch.randn(8, width), weight(8, width)
    rows[2, place] = matrix[5, place] = poison
    result = kernels.int8_linear(rows, *quantise_rows(matrix, group), None, group)
    assert torch.equal(result.isfinite(), (rows @ matrix.T).isfinite())


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize(
    ("dtype", "rows", "outputs", "inputs"),
    [(torch.float32, 1, 37, 256), (torch.bfloat16, 13, 70, 1280), (torch.float32, 257, 1056, 1280)],
)
def test_packed_linear_is_the_aten_form(kernels, packing, dtype, rows, outputs, inputs):
    operands = torch.randn(rows, inputs).to(dtype), *packed_weight(outputs, inputs, packing), weight(outputs), packing
    assert error(kernels.packed_linear(*operands), packed_linear(*operands)) < 2 * TOLERANCE[dtype]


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
    ("video", "filters", "padding"),
    [((2, 7, 5, 9, 7), (70, 3), 0), ((1, 50, 3, 6, 70), (3, 3), 1), ((2, 16, 4, 13, 5), (17, 1), 1)],
)
def test_convolution_of_a_video(kernels, dtype, video, filters, padding):
    frames, weights = torch.randn(video).to(dtype), weight(filters[0], video[1], filters[1], 3, 3, dtype=dtype)
    bias = weight(filters[0], dtype=dtype)
    # Its patch is redone plainly.
    frames[-1, 2, 1, 3, 3] *= 1000
    result = kernels.convolution(frames, weights, bias, (1, 1), (padding, padding))
    assert_matches(result, functional.conv3d, frames, weights, bias, 1, (0, padding, padding))


@every_compute_type
@pytest.mark.parametrize(
    ("queries", "keys", "width", "value_width"), [(1, 1, 8, 8), (70, 77, 40, 40), (17, 301, 7, 19), (65, 97, 1100, 520)]
)
def test_attention(kernels, dtype, queries, keys, width, value_width):
    q = torch.randn(2, queries, 3, width).to(dtype).transpose(1, 2)
    k = torch.randn(2, 3, keys, width).to(dtype)
    v = torch.randn(2, 3, value_width, keys).to(dtype).transpose(2, 3)
    for scale, upcast in ((None, False), (0.05, True)):
        assert_matches(kernels.attention(q, k, v, None, scale, upcast), as_sdpa, q, k, v, None, scale, False)


@every_compute_type
@pytest.mark.parametrize("size", [(70, 200), (2, 70, 200), (2, 1, 1, 200), (1, 3, 70, 200)], ids=str)
def test_attention_with_a_mask(kernels, dtype, size):
    q, k, v = (torch.randn(2, 3, tokens, 24).to(dtype) for tokens in (70, 200, 200))
    mask = torch.randn(size).masked_fill(torch.rand(size) < 0.3, -torch.inf).to(dtype)
    mask[..., :100] = torch.finfo(dtype).min
    for layout in (mask, mask.float().mT.contiguous().mT):
        assert_matches(kernels.attention(q, k, v, layout, None, False), as_sdpa, q, k, v, mask, None, False)


@pytest.mark.parametrize("value", [-torch.inf, torch.finfo(torch.float32).min, torch.nan])
def test_a_query_with_all_keys_masked_out_gives_what_torch_does(kernels, value):
    q, k, v, mask = torch.randn(1, 1, 5, 8), torch.randn(1, 1, 99, 8), torch.randn(1, 1, 99, 8), torch.zeros(5, 99)
    mask[3] = value
    expected = as_sdpa(q, k, v, mask, None, False)
    torch.testing.assert_close(kernels.attention(q, k, v, mask, None, False), expected, equal_nan=True)


class CountingPool(Pool):
    leased_bytes = 0

    def empty_strided(self, size, stride, dtype):
        tensor = super().empty_strided(size, stride, dtype)
        self.leased_bytes += tensor.nbytes
        return tensor


@pytest.mark.parametrize("is_masked", [False, True])
def test_attention_memory_grows_linearly_with_the_tokens(kernels, monkeypatch, is_masked):
    """The kernel allocates nothing itself: beyond a fixed stack, all its memory comes from the pool or from torch."""

    def bytes_taken(tokens):
        q, mask = torch.randn(1, 2, tokens, 16), torch.randn(1, 1, tokens) if is_masked else None
        monkeypatch.setattr(calls, "POOL", pool := CountingPool())
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            kernels.attention(q, q, q, mask, None, False)
        return pool.leased_bytes + sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    short, long = bytes_taken(600), bytes_taken(6000)
    assert short < long <= 10 * short
    assert long < 6000 * 6000 / 10, "a tenth of one byte for each score"


def test_attention_survives_scores_far_beyond_the_range_of_exp(kernels):
    q, k, v = 30 * torch.randn(1, 1, 40, 16), 30 * torch.randn(1, 1, 300, 16), torch.randn(1, 1, 300, 16)
    assert error(kernels.attention(q, k, v, None, None, False), as_sdpa(q, k, v, None, None, False)) < 1e-3


@pytest.mark.parametrize("stored", STORAGE_TYPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_weights_are_read_in_the_type_they_are_stored_in(kernels, dtype, stored):
    image, bias = torch.randn(2, 18, 6, 18).to(dtype), weight(21, dtype=stored)
    matrix = weight(21, 18, dtype=stored)
    for rows in (image, image[0, 0, :2]):
        assert_matches(kernels.linear(rows, matrix, bias), functional.linear, rows, matrix, bias)
    large = torch.randn(256, 512).to(dtype), weight(1024, 512, dtype=stored), weight(1024, dtype=stored)
    assert_matches(kernels.linear(*large), functional.linear, *large)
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
    assert kernels.attention(clean, spoilt, clean, None, None, False)[0, :, 3].isnan().all()


def test_the_number_of_threads_changes_no_bit(kernels):
    image, matrix, filters = torch.randn(2, 20, 50, 40), weight(300, 40), weight(70, 20, 3, 3)
    large = torch.randn(300, 1024), weight(1056, 1024), None
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 7):
            torch.set_num_threads(threads)
            results.append(
                [
                    kernels.linear(image, matrix, None),
                    kernels.int8_linear(image, *quantise_rows(matrix), None, 0),
                    kernels.linear(*large),
                    kernels.int8_linear(large[0], *quantise_rows(large[1]), None, 256),
                    kernels.convolution(image, filters, None, (1, 1), (1, 1)),
                    kernels.convolution(image, filters, None, (2, 2), (1, 1)),
                    kernels.attention(image, image, image, None, None, False),
                ]
            )
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


def test_a_strided_operand_is_refused(kernels):
    with pytest.raises(ValueError, match="contiguous"):
        kernels.linear(torch.randn(8, 8).T, weight(8, 8), None)
