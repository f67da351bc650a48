// out[rows][outputs] = input[rows][inputs] * transposed weight[outputs][inputs] + bias
#pragma once
#include "gguf.h"
#include "strassen.h"

struct Linear {
  Data out, input, weight, bias, scales;
  // `scales` may be absent. It has one float for the whole weight or, in int8, one for each output.
  Index rows, outputs, inputs, scale_count, rotated_group;
};

// Writes whole vectors: the last one ends in zeros.
NOINLINE void read_weight(float* to, const Linear& p, Index output, Index first, Index count) {
  if (p.weight.type >= Q8_0) return read_gguf(to, p.weight, p.inputs, output, first, count);
  read_floats(to, p.weight + output * p.inputs + first, count);
  if (!p.scales.bytes) return;
  const Vector scale = splat(*reinterpret_cast<const float*>(p.scales.bytes));
  for (Index i = 0; i < count; i += LANES) store(to + i, load(to + i) * scale);
}

static void pack_weight(float* panel, const void* right, Index, Index column, Index columns, Index start, Index count,
                        bool pairs) {
  const Linear& p = *static_cast<const Linear*>(right);
  if (p.weight.type < Q8_0 && !p.scales.bytes)
    return pack_transposed(panel, p.weight + column * p.inputs + start, p.inputs, columns, count, pairs);
  pack_rows(panel, columns, count, pairs ? 2 : 1, [&](float* to, Index row, Index first, Index taken) {
    alignas(64) float values[2 * PACKED_RUN];
    if (p.scales.bytes && row + ROWS_AHEAD < columns)
      prefetch_run(p.weight + (column + row + ROWS_AHEAD) * p.inputs + start + first, taken);
    read_weight(pairs ? values : to, p, column + row, start + first, taken);
    if (pairs) read_words(to, floats_at(values), taken, true);
  });
}

INLINE Index multiply_layer(const Product& p, float* workspace, Index threads) {
  return (suits_strassen(p) ? multiply_by_strassen : multiply_blocks)(p, workspace, threads);
}

constexpr Index FEW_ROWS = 4;

// Reading the weight is all the work here, so it is read once, in order, and not packed.
NOINLINE Index linear_of_few_rows(const Linear& p, float* workspace, Index threads) {
  const Index width = round_up(p.inputs, 2 * LANES), size = (p.rows + threads) * width;
  if (!workspace) return size;
  clear(workspace, size);
  for (Index row = 0; row < p.rows; row++) read_floats(workspace + row * width, p.input + row * p.inputs, p.inputs);
#pragma omp parallel for num_threads(int(threads))
  for (Index first = 0; first < p.outputs; first += LANES) {
    const Index count = smaller(LANES, p.outputs - first);
    float *weights = workspace + (p.rows + omp_get_thread_num()) * width, sums[FEW_ROWS][LANES];
    for (Index row = 0; row < p.rows; row++) read_optional(sums[row], p.bias, first, count);
    for (Index output = 0; output < count; output++) {
      read_weight(weights, p, first + output, 0, p.inputs);
      for (Index row = 0; row < p.rows; row++) {
        const float* input = workspace + row * width;
        Vector even = splat(0), odd = splat(0);
        for (Index i = 0; i < width; i += 2 * LANES) {
          even = multiply_add(load(input + i), load(weights + i), even);
          odd = multiply_add(load(input + i + LANES), load(weights + i + LANES), odd);
        }
        sums[row][output] += sum_of_lanes(even + odd);
      }
    }
    for (Index row = 0; row < p.rows; row++) write_floats(p.out + row * p.outputs + first, sums[row], count);
  }
  return size;
}

KERNEL kiln_linear(const Linear& p, float* workspace, Index threads) {
  if (p.rows <= FEW_ROWS) return linear_of_few_rows(p, workspace, threads);
  const bool pairs = works_in_pairs(p.input.type);
  return multiply_layer({p.out, p.input, {}, p.bias, 1, p.rows, p.outputs, p.inputs, pairs, pack_weight, &p},
                        workspace, threads);
}
