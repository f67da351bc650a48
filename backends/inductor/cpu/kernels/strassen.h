// One level of Strassen's method: both sides are cut into quarters, and seven products of their sums do for eight.
// A result is exact only to the size of those products. Where they dwarf it, it is drowned, and is redone plainly.
#pragma once
#include <float.h>

#include "product.h"

// Quarters count from 1 in reading order. Each pair is a sum, or a difference if its second is negative, or one quarter
// alone. The product of `left` and `right` goes into both quarters of `out`.
struct QuarterProduct {
  int left[2], right[2], out[2];
};

constexpr Index QUARTER_PRODUCTS = 7;
constexpr QuarterProduct STRASSEN[QUARTER_PRODUCTS] = {
    {{1, 4}, {1, 4}, {1, 4}},  {{3, 4}, {1, 0}, {3, -4}}, {{1, 0}, {2, -4}, {2, 4}}, {{4, 0}, {3, -1}, {1, 3}},
    {{1, 2}, {4, 0}, {2, -1}}, {{3, -1}, {1, 2}, {4, 0}}, {{2, -4}, {3, 4}, {1, 0}}};

constexpr Index QUARTER_PANELS = 6, PACKED_QUARTER = QUARTER_PANELS * PANEL * BLOCK_DEPTH;

// On smaller sides the sums cost what they save. AVX-512 multiplies faster, and has not been shown to gain.
INLINE bool suits_strassen(const Product& p) {
  const bool has_room_for_sums = !p.quantisation || INTEGERS_PER_WORD == 2;
  const bool has_equal_halves = p.columns % (2 * PANEL) == 0 && p.depth % (2 * LANES) == 0;
  return LANES == 8 && has_room_for_sums && has_equal_halves && p.rows >= 256 && p.columns >= 1024 && p.depth >= 512;
}

enum class Numbers { FLOATS, SHORTS, INTEGERS };

// to = first + second, or with `subtract` first - second
template <Numbers NUMBERS>
INLINE void add_runs(float* to, const float* first, const float* second, bool subtract, Index count) {
  for (Index i = 0; i < count; i += LANES) {
    const Vector a = load(first + i), b = load(second + i);
    if (NUMBERS == Numbers::FLOATS) store(to + i, subtract ? a - b : a + b);
    if (NUMBERS == Numbers::SHORTS) store(to + i, subtract ? subtract_shorts(a, b) : add_shorts(a, b));
    if (NUMBERS == Numbers::INTEGERS) store(to + i, subtract ? subtract_integers(a, b) : add_integers(a, b));
  }
}

INLINE float* quarter_at(float* quarters, Index step, int number) {
  return quarters + (larger(number, -number) - 1) * step;
}

// Gives `to`, or the quarter itself if it stands alone.
NOINLINE const float* sum_quarters(float* to, float* quarters, Index step, const int* pair, Index count, bool shorts) {
  const float* first = quarter_at(quarters, step, pair[0]);
  if (!pair[1]) return first;
  if (shorts)
    add_runs<Numbers::SHORTS>(to, first, quarter_at(quarters, step, pair[1]), pair[1] < 0, count);
  else
    add_runs<Numbers::FLOATS>(to, first, quarter_at(quarters, step, pair[1]), pair[1] < 0, count);
  return to;
}

// A run of rows. Each row of its upper half is paired with one of the lower, though the last may have no partner.
struct Band {
  Index row, rows, pairs;
  // The seven sums of the left side, as [depth block][product][pair][depth within the block].
  float* sums;
  // Each row is divided by its scale, or one token with huge values would drown its partner in rounding errors.
  float* scales;
};

INLINE Index depth_block(const Product& p) {
  return round_up(divide_up(p.depth / 2, divide_up(p.depth / 2, BLOCK_DEPTH)), LANES);
}

// The sum of its magnitudes, which one huge channel sways less than it would the largest. Rounded down to a power of
// two, it divides exactly. It is 0 for a row of zeros, and infinite for one that is not finite.
NOINLINE float row_scale(const Product& p, Index row) {
  if (p.quantisation) return 1;
  Vector sums = splat(0);
  with_constant_type(p.left + row * p.depth, [&](Data from) {
    for (Index i = 0; i < p.depth; i += 2 * LANES)
      sums = sums + (magnitude(load(from + i)) + magnitude(load(from + i + LANES)));
  });
  return same_bits<float>(same_bits<uint32_t>(sum_of_lanes(sums)) & 0x7f800000);
}

INLINE void read_scaled(float* to, Data from, Index count, float scale) {
  // Such a row's results are zeros, or are redone.
  if (scale == 0 || scale > FLT_MAX) return clear(to, count);
  if (scale == 1) return read_floats(to, from, count);
  const Vector factor = splat(1 / scale);
  with_constant_type(from, [&](Data values) {
    for (Index i = 0; i < count; i += LANES) store(to + i, load(values + i) * factor);
  });
}

NOINLINE void sum_left_side(const Product& p, const Band& band, Index pair) {
  alignas(64) float quarters[4 * BLOCK_DEPTH];
  const Index half = p.depth / 2, step = depth_block(p), rows[] = {pair, band.pairs + pair};
  for (Index row : rows) band.scales[row] = row < band.rows ? row_scale(p, band.row + row) : 0;
  for (Index start = 0; start < half; start += step) {
    const Index count = smaller(step, half - start);
    for (Index i = 0; i < 4; i++)
      read_scaled(quarters + i * BLOCK_DEPTH, p.left + (band.row + rows[i / 2]) * p.depth + i % 2 * half + start, count,
                  band.scales[rows[i / 2]]);
    float* to = band.sums + QUARTER_PRODUCTS * band.pairs * start + pair * count;
    for (const QuarterProduct& product : STRASSEN) {
      const float* sum = sum_quarters(to, quarters, BLOCK_DEPTH, product.left, count, p.quantisation);
      if (sum != to) memcpy(to, sum, count * sizeof(float));
      to += band.pairs * count;
    }
  }
}

// After the four quarters of the results comes one with the largest product that each place has seen.
constexpr int PEAKS = 5;

// Adds left[pairs][depth] * right[panels][depth][PANEL] to those of the quarters in `results` that `out` names.
template <Word WORD>
NOINLINE void add_product(float* results, Index result_step, const int* out, const float* left, Index pairs,
                          const float* right, Index panels, Index depth) {
  constexpr Numbers SUMS = WORD == Word::INTEGERS ? Numbers::INTEGERS : Numbers::FLOATS;
  alignas(64) float tile[TILE_ROWS * PANEL];
  const Index targets = out[1] ? 2 : 1;
  for (Index row = 0; row < pairs; row += TILE_ROWS) {
    const Index rows = smaller(TILE_ROWS, pairs - row);
    for (Index panel = 0; panel < panels; panel++, results += TILE_ROWS * PANEL) {
      for (Index i = 0; i < targets; i++)
        prefetch_run(floats_at(quarter_at(results, result_step, out[i])), rows * PANEL);
      float* peaks = quarter_at(results, result_step, PEAKS);
      if (SUMS == Numbers::FLOATS) prefetch_run(floats_at(peaks), rows * PANEL);
      const Left words = {left + row * depth, depth, 1, panel == 0 ? TILE_ROWS * depth : 0};
      multiply_tiles<WORD>(tile, words, rows, right + panel * depth * PANEL, depth, false);
      for (Index i = 0; i < targets; i++) {
        float* to = quarter_at(results, result_step, out[i]);
        add_runs<SUMS>(to, to, tile, out[i] < 0, rows * PANEL);
      }
      if (SUMS == Numbers::FLOATS)
        for (Index i = 0; i < rows * PANEL; i += LANES)
          store(peaks + i, larger_magnitude(load(peaks + i), load(tile + i)));
    }
  }
}

// Ordinary products are up to three times the size of the results.
constexpr float MOST_PEAK_PER_RESULT = 32;

// The rows of one panel from the first that is drowned to the last, or all if a column is.
NOINLINE Block drowned_part(const Band& band, const float* results, const float* peaks, Index first_row, Index column,
                            Index panels) {
  const Index rows = smaller(band.pairs, band.rows - first_row);
  const Block whole = {0, band.row + first_row, rows, column, PANEL};
  Index first = rows, end = 0;
  Vector column_margins[PANEL_VECTORS] = {};
  for (Index row = 0; row < rows; row++) {
    const float scale = band.scales[first_row + row];
    if (scale > FLT_MAX) return whole;
    const Index at = (row / TILE_ROWS * panels * TILE_ROWS + row % TILE_ROWS) * PANEL;
    Vector row_margin = splat(0);
    UNROLL for (int i = 0; i < PANEL_VECTORS; i++) {
      const Vector most = magnitude(load(results + at + i * LANES)) * splat(MOST_PEAK_PER_RESULT);
      // A row of zeros is exact, unless a weight is not finite.
      const Vector margin = (most - load(peaks + at + i * LANES)) * splat(scale > 0 ? 1.0f : 0.0f);
      row_margin = row_margin + margin, column_margins[i] = column_margins[i] + margin;
    }
    if (lanes_below(row_margin, splat(0)) && sum_of_lanes(row_margin) < 0) first = smaller(first, row), end = row + 1;
  }
  for (Vector margin : column_margins)
    if (lanes_below(margin, splat(0)) | lanes_below(splat(FLT_MAX), margin)) return whole;
  return {0, whole.row + first, larger(end - first, 0), column, PANEL};
}

NOINLINE void write_quarter(const Product& p, const Band& band, float* results, Index first_row, Index column,
                            Index panels) {
  alignas(64) float bias[QUARTER_PANELS * PANEL];
  read_optional(bias, p.column_bias, column, panels * PANEL);
  for (Index row = first_row, end = smaller(band.rows, row + band.pairs); row < end; row += TILE_ROWS) {
    const Index rows = smaller(TILE_ROWS, end - row);
    for (Index panel = 0; panel < panels; panel++, results += TILE_ROWS * PANEL) {
      if (!p.quantisation)
        for (Index i = 0; i < rows * PANEL; i += LANES)
          store(results + i, load(results + i) * splat(band.scales[row + i / PANEL]));
      write_tile(p, 0, results, band.row + row, rows, column + panel * PANEL, bias + panel * PANEL);
    }
  }
}

// These panels of the left half of the columns, with the same ones of the right half.
NOINLINE void multiply_band(const Product& p, const Band& band, Index column, Index panels, float* workspace) {
  float *packed = workspace, *summed = packed + 4 * PACKED_QUARTER, *results = summed + PACKED_QUARTER;
  const Index half = p.depth / 2, step = depth_block(p);
  const Index result_step = round_up(band.pairs, TILE_ROWS) * panels * PANEL;
  const auto add = p.quantisation ? add_product<Word::INTEGERS> : add_product<Word::ONE_FLOAT>;
  clear(results, PEAKS * result_step);
  for (Index start = 0; start < half; start += step) {
    const Index count = smaller(step, half - start);
    for (Index i = 0; i < 4; i++)
      for (Index panel = 0; panel < panels; panel++)
        p.pack(packed + i * PACKED_QUARTER + panel * count * PANEL, p.right, 0,
               i % 2 * p.columns / 2 + column + panel * PANEL, PANEL, i / 2 * half + start, count, false);
    const float* left = band.sums + QUARTER_PRODUCTS * band.pairs * start;
    for (const QuarterProduct& product : STRASSEN) {
      const float* right =
          sum_quarters(summed, packed, PACKED_QUARTER, product.right, panels * count * PANEL, p.quantisation);
      add(results, result_step, product.out, left, band.pairs, right, panels, count);
      left += band.pairs * count;
    }
  }
  const float* peaks = quarter_at(results, result_step, PEAKS);
  for (Index i = 0; i < 4; i++) {
    float* quarter = results + i * result_step;
    const Index first_row = i / 2 * band.pairs, first_column = i % 2 * p.columns / 2 + column;
    Block drowned[QUARTER_PANELS] = {};
    for (Index panel = 0; panel < panels && !p.quantisation; panel++) {
      const Index at = panel * TILE_ROWS * PANEL;
      drowned[panel] = drowned_part(band, quarter + at, peaks + at, first_row, first_column + panel * PANEL, panels);
    }
    write_quarter(p, band, quarter, first_row, first_column, panels);
    for (const Block& block : drowned)
      if (block.rows) multiply_block(p, block, packed);
  }
}

// As `multiply_blocks`, for a batch of one that `suits_strassen`.
NOINLINE Index multiply_by_strassen(const Product& p, float* workspace, Index threads) {
  const Index most_pairs = divide_up(p.rows, 2 * divide_up(p.rows, BLOCK_ROWS)), panels = p.columns / 2 / PANEL;
  const Index blocks = smaller(panels, round_up(divide_up(panels, QUARTER_PANELS), threads));
  const Index left_size = round_up(QUARTER_PRODUCTS * most_pairs * p.depth / 2, CACHE_LINE_WORDS);
  const Index shared = left_size + round_up(2 * most_pairs, CACHE_LINE_WORDS);
  const Index per_thread = 5 * PACKED_QUARTER + PEAKS * round_up(most_pairs, TILE_ROWS) * QUARTER_PANELS * PANEL;
  if (workspace) {
#pragma omp parallel num_threads(int(threads))
    for (Index row = 0; row < p.rows; row += 2 * most_pairs) {
      const Index rows = smaller(2 * most_pairs, p.rows - row);
      const Band band = {row, rows, divide_up(rows, 2), workspace, workspace + left_size};
#pragma omp for schedule(dynamic, LANES)
      for (Index pair = 0; pair < band.pairs; pair++) sum_left_side(p, band, pair);
#pragma omp for schedule(dynamic)
      for (Index block = 0; block < blocks; block++) {
        const Index first = panels * block / blocks, end = panels * (block + 1) / blocks;
        multiply_band(p, band, first * PANEL, end - first, workspace + shared + omp_get_thread_num() * per_thread);
      }
    }
  }
  return shared + threads * per_thread;
}
