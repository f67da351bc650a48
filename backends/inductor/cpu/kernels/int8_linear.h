// A linear layer in 8 bits, as in backends/int8.py. The input is quantised first, and the weight as it is packed.
#pragma once
#include <float.h>

#include "linear.h"

constexpr float LARGEST_INT8 = 127;
constexpr Index QUAD_RUN = 4 * LANES;

// NaN if the row holds one.
NOINLINE float scale_of(Data row, Index count) {
  float lanes[QUAD_RUN];
  Vector peak = splat(0);
  const Index whole = count / (2 * LANES) * (2 * LANES);
  with_constant_type(row, [&](Data from) {
    for (Index i = 0; i < whole; i += 2 * LANES)
      peak = larger_magnitude(peak, larger_magnitude(load(from + i), load(from + i + LANES)));
  });
  read_floats(lanes, row + whole, count - whole);
  for (Index i = 0; i < count - whole; i += LANES) peak = larger_magnitude(peak, load(lanes + i));
  store(lanes, peak);
  float largest = FLT_MIN * LARGEST_INT8;
  for (Index i = 0; i < LANES; i++) largest = lanes[i] > largest || lanes[i] != lanes[i] ? lanes[i] : largest;
  return largest / LARGEST_INT8;
}

// Writes whole vectors, which end in zeros. The bits of `flip` are then inverted in each word.
NOINLINE void quantise(float* to, Data row, Index count, float scale, uint32_t flip) {
  const Vector factor = splat(1 / scale);
  const auto quads_at = [&](Data from) {
    return to_quads(load(from) * factor, load(from + LANES) * factor, load(from + 2 * LANES) * factor,
                    load(from + 3 * LANES) * factor, flip);
  };
  const Index whole = count / QUAD_RUN * QUAD_RUN;
  with_constant_type(row, [&](Data from) {
    for (Index i = 0; i < whole; i += QUAD_RUN) store(to + i / 4, quads_at(from + i));
  });
  if (whole < count) {
    float rest[QUAD_RUN] = {};
    read_floats(rest, row + whole, count - whole);
    store(to + whole / 4, quads_at(floats_at(rest)));
  }
}

// The instruction takes one side unsigned, so 128 is added to each weight.
constexpr uint32_t WEIGHT_SHIFT = 0x80808080;

// What that shift adds to each product of this row.
NOINLINE uint32_t excess_of(const float* row, Index words) {
  Vector sums = splat(0);
  for (Index i = 0; i < words; i += LANES) sums = multiply_add_quads(load(row + i), splat_bits(WEIGHT_SHIFT), sums);
  uint32_t lanes[LANES], excess = 0;
  memcpy(lanes, &sums, sizeof lanes);
  for (uint32_t lane : lanes) excess += lane;
  return excess;
}

struct QuantisedWeight {
  const Linear& layer;
  const float* scales;
};

static void pack_quantised_weight(float* panel, const void* right, Index, Index column, Index columns, Index start,
                                  Index words, bool) {
  const QuantisedWeight& weight = *static_cast<const QuantisedWeight*>(right);
  const Linear& p = weight.layer;
  pack_rows(panel, p.weight + column * p.inputs + 4 * start, p.inputs, columns,
            smaller(4 * words, p.inputs - 4 * start), 4, [&](float* to, Data from, Index count, Index row) {
              quantise(to, from, count, weight.scales[column + row], WEIGHT_SHIFT);
            });
}

KERNEL kiln_int8_linear(const Linear& p, float* workspace, Index threads) {
  const Index words = round_up(p.inputs, QUAD_RUN) / 4, rows = round_up(p.rows, CACHE_LINE_WORDS);
  const Index own = rows * (words + 2) + round_up(p.outputs, PANEL);
  Product product = {p.out, {}, {}, p.bias, 1, p.rows, p.outputs, words, false, pack_quantised_weight};
  if (!workspace) return own + multiply_blocks(product, nullptr, threads);

  float *input = workspace, *row_scales = input + rows * words, *column_scales = row_scales + 2 * rows;
  uint32_t* excess = reinterpret_cast<uint32_t*>(row_scales + rows);
  clear(column_scales, round_up(p.outputs, PANEL));
#pragma omp parallel num_threads(int(threads))
  {
#pragma omp for schedule(dynamic, PANEL) nowait
    for (Index column = 0; column < p.outputs; column++)
      column_scales[column] = scale_of(p.weight + column * p.inputs, p.inputs);
#pragma omp for schedule(dynamic, LANES) nowait
    for (Index row = 0; row < p.rows; row++) {
      row_scales[row] = scale_of(p.input + row * p.inputs, p.inputs);
      quantise(input + row * words, p.input + row * p.inputs, p.inputs, row_scales[row], 0);
      excess[row] = excess_of(input + row * words, words);
    }
  }
  const QuantisedWeight weight = {p, column_scales};
  const Quantisation quantisation = {row_scales, column_scales, excess};
  product.left = floats_at(input), product.right = &weight, product.quantisation = &quantisation;
  return own + multiply_blocks(product, workspace + own, threads);
}
