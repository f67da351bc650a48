// A linear layer in 8 bits, as in backends/int8.py. The input is quantised first, and the weight as it is packed.
#pragma once
#include <float.h>

#include "linear.h"

constexpr float LARGEST_INT8 = 127;
constexpr Index INTEGER_RUN = INTEGERS_PER_WORD * LANES;

// NaN if the row holds one.
NOINLINE float scale_of(Data row, Index count) {
  float lanes[2 * LANES];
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

// Writes whole vectors, which end in zeros.
NOINLINE void quantise(float* to, Data row, Index count, float scale, uint32_t shift) {
  const Vector factor = splat(1 / scale);
  const auto words_at = [&](Data from) {
    Vector values[INTEGERS_PER_WORD];
    UNROLL for (int i = 0; i < INTEGERS_PER_WORD; i++) values[i] = load(from + i * LANES) * factor;
    return to_integers(values, shift);
  };
  const Index whole = count / INTEGER_RUN * INTEGER_RUN;
  with_constant_type(row, [&](Data from) {
    for (Index i = 0; i < whole; i += INTEGER_RUN) store(to + i / INTEGERS_PER_WORD, words_at(from + i));
  });
  if (whole < count) {
    float rest[INTEGER_RUN] = {};
    read_floats(rest, row + whole, count - whole);
    store(to + whole / INTEGERS_PER_WORD, words_at(floats_at(rest)));
  }
}

// What the weights' shift adds to each product of this row.
NOINLINE uint32_t excess_of(const float* row, Index words) {
  Vector sums = splat(0);
  for (Index i = 0; i < words; i += LANES) sums = multiply_add_integers(load(row + i), splat_bits(RIGHT_SHIFT), sums);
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
  const Index first = INTEGERS_PER_WORD * start, count = smaller(INTEGERS_PER_WORD * words, p.inputs - first);
  pack_rows(panel, p.weight + column * p.inputs + first, p.inputs, columns, count, INTEGERS_PER_WORD,
            [&](float* to, Data from, Index taken, Index row) {
              quantise(to, from, taken, weight.scales[column + row], RIGHT_SHIFT);
            });
}

KERNEL kiln_int8_linear(const Linear& p, float* workspace, Index threads) {
  const Index words = round_up(p.inputs, INTEGER_RUN) / INTEGERS_PER_WORD, rows = round_up(p.rows, CACHE_LINE_WORDS);
  const Index own = rows * (words + 2) + round_up(p.outputs, PANEL);
  QuantisedWeight weight = {p};
  Quantisation quantisation = {};
  Product product = {p.out, {}, {}, p.bias, 1, p.rows, p.outputs, words, false, pack_quantised_weight, &weight};
  product.quantisation = &quantisation;
  if (!workspace) return own + multiply_layer(product, nullptr, threads);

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
      excess[row] = RIGHT_SHIFT ? excess_of(input + row * words, words) : 0;
    }
  }
  product.left = floats_at(input), weight.scales = column_scales, quantisation = {row_scales, column_scales, excess};
  return own + multiply_layer(product, workspace + own, threads);
}
