// A linear layer in 8 bits, as in backends/ops/int8.py. The input is rotated and quantised first.
#pragma once
#include <float.h>

#include "linear.h"

constexpr float LARGEST_INT8 = 127;
constexpr Index INTEGER_RUN = INTEGERS_PER_WORD * LANES;

// NaN if the row holds one. It reads whole vectors.
NOINLINE float scale_of(const float* row, Index count) {
  float lanes[LANES];
  Vector peak = splat(0);
  for (Index i = 0; i < count; i += LANES) peak = larger_magnitude(peak, load(row + i));
  store(lanes, peak);
  float largest = FLT_MIN * LARGEST_INT8;
  for (Index i = 0; i < LANES; i++) largest = lanes[i] > largest || lanes[i] != lanes[i] ? lanes[i] : largest;
  return largest / LARGEST_INT8;
}

INLINE Vector words_at(Data from, Vector factor, uint32_t shift) {
  Vector values[INTEGERS_PER_WORD];
  UNROLL for (int i = 0; i < INTEGERS_PER_WORD; i++) values[i] = load(from + i * LANES) * factor;
  return to_integers(values, shift);
}

// Writes whole vectors, which end in zeros.
template <Type TYPE>
NOINLINE void quantise(float* to, char* bytes, Index count, float scale, uint32_t shift) {
  const Data row = {bytes, TYPE};
  const Vector factor = splat(1 / scale);
  const Index whole = count / INTEGER_RUN * INTEGER_RUN;
  for (Index i = 0; i < whole; i += INTEGER_RUN) store(to + i / INTEGERS_PER_WORD, words_at(row + i, factor, shift));
  if (whole < count) {
    float rest[INTEGER_RUN] = {};
    read_floats(rest, row + whole, count - whole);
    store(to + whole / INTEGERS_PER_WORD, words_at(floats_at(rest), factor, shift));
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

// The 16 by 16 power of the Hadamard matrix is a small product. Each further factor mixes whole vectors.
NOINLINE void rotate(float* row, Index count, Index group, const float* hadamard) {
  for (float* values = row; values < row + count; values += 16) {
    Vector sums[16 / LANES];
    UNROLL for (int i = 0; i < 16 / LANES; i++) sums[i] = splat(0);
    UNROLL for (int from = 0; from < 16; from++) {
      UNROLL for (int i = 0; i < 16 / LANES; i++)
        sums[i] = multiply_add(values[from], load(hadamard + 16 * from + i * LANES), sums[i]);
    }
    UNROLL for (int i = 0; i < 16 / LANES; i++) store(values + i * LANES, sums[i]);
  }
  for (Index step = 16; step < group; step *= 4)
    for (float* four = row; four < row + count; four += 4 * step)
      for (float* at = four; at < four + step; at += LANES) {
        Vector values[4];
        UNROLL for (int i = 0; i < 4; i++) values[i] = load(at + i * step);
        const Vector sum = (values[0] + values[1]) + (values[2] + values[3]);
        UNROLL for (int i = 0; i < 4; i++) store(at + i * step, multiply_add(-2, values[3 - i], sum));
      }
}

// With the whole rotation's normalisation in it.
INLINE void fill_hadamard(float* matrix, Index group) {
  float size = 1;
  for (Index width = 1; width < group; width *= 4) size /= 2;
  for (int row = 0; row < 16; row++)
    for (int column = 0; column < 16; column++)
      matrix[16 * row + column] = (row % 4 + column % 4 == 3) == (row / 4 + column / 4 == 3) ? size : -size;
}

static void pack_int8_weight(float* panel, const void* right, Index, Index column, Index columns, Index start,
                             Index words, bool) {
  const Linear& p = *static_cast<const Linear*>(right);
  const Index offset = INTEGERS_PER_WORD * start, count = smaller(INTEGERS_PER_WORD * words, p.inputs - offset);
  pack_rows(panel, columns, count, INTEGERS_PER_WORD, [&](float* to, Index row, Index first, Index taken) {
    const Data from = p.weight + (column + row) * p.inputs + offset + first;
    if (row + ROWS_AHEAD < columns) prefetch_run(from + ROWS_AHEAD * p.inputs, taken);
    quantise<INT8>(to, from.bytes, taken, 1, RIGHT_SHIFT);
  });
}

KERNEL kiln_int8_linear(const Linear& p, float* workspace, Index threads) {
  const Index width = round_up(p.inputs, INTEGER_RUN), words = width / INTEGERS_PER_WORD;
  const Index rows = round_up(p.rows, CACHE_LINE_WORDS), columns = round_up(p.outputs, PANEL);
  const Index own = rows * (words + 2) + columns + threads * width;
  Quantisation quantisation = {};
  Product product = {p.out, {}, {}, p.bias, 1, p.rows, p.outputs, words, false, pack_int8_weight, &p};
  product.quantisation = &quantisation;
  if (!workspace) return own + multiply_layer(product, nullptr, threads);

  float *input = workspace, *row_scales = input + rows * words, *column_scales = row_scales + 2 * rows;
  uint32_t* excess = reinterpret_cast<uint32_t*>(row_scales + rows);
  const float* scales = reinterpret_cast<const float*>(p.scales.bytes);
  for (Index column = 0; column < columns; column++) column_scales[column] = scales[smaller(column, p.scale_count - 1)];
  alignas(64) float hadamard[16 * 16];
  fill_hadamard(hadamard, p.rotated_group);
#pragma omp parallel for schedule(dynamic, LANES) num_threads(int(threads))
  for (Index row = 0; row < p.rows; row++) {
    float* values = column_scales + columns + omp_get_thread_num() * width;
    read_floats(values, p.input + row * p.inputs, p.inputs);
    if (p.rotated_group) rotate(values, p.inputs, p.rotated_group, hadamard);
    row_scales[row] = scale_of(values, p.inputs);
    quantise<FLOAT32>(input + row * words, reinterpret_cast<char*>(values), p.inputs, row_scales[row], 0);
    excess[row] = RIGHT_SHIFT ? excess_of(input + row * words, words) : 0;
  }
  product.left = floats_at(input), quantisation = {row_scales, column_scales, excess};
  return own + multiply_layer(product, workspace + own, threads);
}
