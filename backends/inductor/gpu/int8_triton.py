"""Kiln's Triton kernels for `kiln::int8_linear`. Inductor's own products refuse cards with fewer than 68 SMs."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _mixed(values: tl.tensor, STEP: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    fours = tl.reshape(values, (RUN // (4 * STEP), 4, STEP))
    return tl.reshape(tl.sum(fours, 1)[:, None, :] - 2 * fours, (RUN,))


@triton.jit
def _rotated_run(
    row: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """Each factor of the rotation is `_mixed` and a reversal. Reading each group backwards does all the reversals."""
    index = first + tl.arange(0, RUN)
    values = tl.load(row + (index ^ (GROUP - 1)), index < WIDTH, 0.0).to(tl.float32)
    values = _mixed(_mixed(values, 1, RUN), 4, RUN) * 0.25
    if GROUP > 16:
        values = _mixed(values, 16, RUN) * 0.5
    if GROUP > 64:
        values = _mixed(values, 64, RUN) * 0.5
    return values


@triton.jit
def rotate_and_quantise(
    source: tl.tensor, rows: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr
) -> None:
    """One row for each program. Its second pass finds the row in the cache."""
    row = tl.program_id(0).to(tl.int64)
    peaks = tl.zeros((RUN,), tl.float32)
    for first in range(0, WIDTH, RUN):
        values = _rotated_run(source + row * WIDTH, first, WIDTH, GROUP, RUN)
        # A maximum would drop a NaN, which must reach the result.
        peaks = tl.maximum(peaks, tl.where(values == values, tl.abs(values), float("inf")))
    scale = tl.maximum(tl.max(peaks, 0) / 127, 1e-30)
    tl.store(scales + row, scale)
    for first in range(0, WIDTH, RUN):
        index = first + tl.arange(0, RUN)
        values = _rotated_run(source + row * WIDTH, first, WIDTH, GROUP, RUN)
        tl.store(rows + row * WIDTH + index, libdevice.nearbyint(values * (1 / scale)).to(tl.int8), index < WIDTH)


@triton.jit
def product(
    rows: tl.tensor,
    row_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE_STEP: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Programs that run together take eight tiles of rows down each column, so that both sides stay in the L2 cache."""
    per_band = 8 * tl.cdiv(OUTPUTS, TILE_COLUMNS)
    top, place = tl.program_id(0) // per_band * 8, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(count, TILE_ROWS) - top, 8)
    row = (top + place % height) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    column = place // height * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    # Past the edge it reads the first rows again, which spares the loop its masks.
    read_row, read_column, depth = row % count, column % OUTPUTS, tl.arange(0, DEPTH)
    left = rows + read_row.to(tl.int64)[:, None] * WIDTH + depth[None, :]
    right = weight + read_column.to(tl.int64)[None, :] * WIDTH + depth[:, None]
    sums = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.int32)
    for first in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            left_tile, right_tile = tl.load(left + first), tl.load(right + first)
        else:
            left_tile = tl.load(left + first, depth[None, :] < WIDTH - first, 0)
            right_tile = tl.load(right + first, depth[:, None] < WIDTH - first, 0)
        sums = tl.dot(left_tile, right_tile, sums, out_dtype=tl.int32)
    result = sums.to(tl.float32) * tl.load(row_scales + read_row)[:, None]
    result *= tl.load(scales + read_column * SCALE_STEP)[None, :]
    if HAS_BIAS:
        result += tl.load(bias + read_column).to(tl.float32)[None, :]
    is_inside = (row < count)[:, None] & (column < OUTPUTS)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * OUTPUTS + column[None, :], result.to(out.dtype.element_ty), is_inside)
