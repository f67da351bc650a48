// A large matrix product, in blocks that fit the caches. The right side is packed afresh in each call.
#pragma once
#include "tile.h"

constexpr Index BLOCK_DEPTH = 512, BLOCK_ROWS = 1536;
constexpr Index BLOCK_PANELS = LANES == 16 ? 4 : 8;  // half the L2 cache of the usual AVX-512 or AVX2 core

// An integer sum stands for (sum - row_excess) * row_scale * column_scale.
struct Quantisation {
  const float *row_scales, *column_scales;
  const uint32_t* row_excess;
};

// out[batch][rows][columns] = left[rows][depth] * right[batch][depth][columns] + row_bias + column_bias
struct Product {
  Data out, left, row_bias, column_bias;
  Index batch, rows, columns, depth;
  bool pairs;
  // Packs `columns` columns of the right side from `column` on, over `count` steps of depth from `start` on.
  void (*pack)(float* panel, const void* right, Index item, Index column, Index columns, Index start, Index count,
               bool pairs);
  const void* right;
  // If given, both sides are words of integers, and `depth` counts words.
  const Quantisation* quantisation;
};

struct Block {
  Index item, row, rows, column, columns;
};

INLINE void dequantise_tile(const Quantisation& q, float* sums, Index row, Index rows, Index column) {
  for (Index r = row; r < row + rows; r++, sums += PANEL) {
    const Vector correction = splat_bits(0 - q.row_excess[r]), scale = splat(q.row_scales[r]);
    for (Index i = 0; i < PANEL; i += LANES)
      store(sums + i,
            from_integers(add_integers(load(sums + i), correction)) * scale * load(q.column_scales + column + i));
  }
}

INLINE void write_tile(const Product& p, Index item, float* sums, Index row, Index rows, Index column,
                       const float* bias) {
  alignas(64) float row_bias[LANES];
  if (p.quantisation) dequantise_tile(*p.quantisation, sums, row, rows, column);
  read_optional(row_bias, p.row_bias, row, rows);
  for (Index r = 0; r < rows; r++, sums += PANEL) {
    for (Index i = 0; i < PANEL; i += LANES) store(sums + i, load(sums + i) + load(bias + i) + splat(row_bias[r]));
    write_floats(p.out + (item * p.rows + row + r) * p.columns + column, sums, smaller(PANEL, p.columns - column));
  }
}

NOINLINE void multiply_block(const Product& p, const Block& block, float* workspace) {
  constexpr Index STAGED_STEP = BLOCK_DEPTH + LANES;
  alignas(64) float staged[TILE_ROWS * STAGED_STEP], bias[BLOCK_PANELS * PANEL] = {};
  float *packed = workspace, *all_sums = workspace + BLOCK_PANELS * BLOCK_DEPTH * PANEL;
  const Index panels = divide_up(block.columns, PANEL), passes = divide_up(words_in(p.depth, p.pairs), BLOCK_DEPTH);
  const Index step = round_up(divide_up(p.depth, passes), p.pairs ? 2 * LANES : LANES);
  const bool left_is_words = p.pairs ? p.left.type == BFLOAT16 && p.depth % 2 == 0 : p.left.type == FLOAT32;
  read_optional(bias, p.column_bias, block.column, block.columns);

  for (Index start = 0; start < p.depth; start += step) {
    const Index count = smaller(step, p.depth - start), words = words_in(count, p.pairs);
    const Index panel_size = round_up(words, LANES) * PANEL;
    for (Index i = 0; i < panels; i++)
      p.pack(packed + i * panel_size, p.right, block.item, block.column + i * PANEL,
             smaller(PANEL, block.columns - i * PANEL), start, count, p.pairs);

    float* sums = all_sums;
    for (Index row = block.row, end = row + block.rows; row < end; row += TILE_ROWS) {
      const Index rows = smaller(TILE_ROWS, end - row);
      const Data from = p.left + row * p.depth + start;
      const Index row_step = words_in(p.depth, p.pairs);
      Left left = {reinterpret_cast<const float*>(from.bytes), row_step, 1, TILE_ROWS * row_step};
      if (!left_is_words) {
        for (Index r = 0; r < rows; r++) {
          read_words(staged + r * STAGED_STEP, from + r * p.depth, count, p.pairs);
          prefetch_run(from + (r + TILE_ROWS) * p.depth, count);
        }
        left = {staged, STAGED_STEP, 1, 0};
      }
      for (Index i = 0; i < panels; i++) {
        const Data out = p.out + (block.item * p.rows + row) * p.columns + block.column + i * PANEL;
        if (start + count == p.depth)
          for (Index r = 0; r < rows; r++) prefetch_run(out + r * p.columns, PANEL);
        if (p.quantisation)
          multiply_tiles<Word::INTEGERS>(sums, left, rows, packed + i * panel_size, words, start > 0);
        else
          multiply(sums, left, rows, packed + i * panel_size, words, start > 0, p.pairs);
        if (start + count == p.depth)
          write_tile(p, block.item, sums, row, rows, block.column + i * PANEL, bias + i * PANEL);
        // AVX2 has too few multiplications in a step to hide fetching the same rows again.
        if (LANES == 8) left.ahead = 0;
        if (step < p.depth) sums += TILE_ROWS * PANEL;
      }
    }
  }
}

// Like every kernel, it returns the floats of workspace that it needs, and does nothing more if `workspace` is null.
NOINLINE Index multiply_blocks(const Product& p, float* workspace, Index threads) {
  const Index panels = divide_up(p.columns, PANEL), column_blocks = divide_up(panels, BLOCK_PANELS);
  // Several blocks a thread even out the load, but each packs the right side again.
  const Index wanted = divide_up(4 * threads, p.batch * column_blocks);
  const Index cuts = larger(divide_up(p.rows, BLOCK_ROWS), smaller(wanted, divide_up(p.rows, 128)));
  const Index rows = round_up(divide_up(p.rows, cuts), TILE_ROWS), row_blocks = divide_up(p.rows, rows);
  const Index per_thread = BLOCK_PANELS * PANEL * (BLOCK_DEPTH + rows);
  if (workspace) {
#pragma omp parallel for schedule(dynamic) num_threads(int(threads))
    for (Index task = 0; task < p.batch * row_blocks * column_blocks; task++) {
      const Index across = task % column_blocks, row = task / column_blocks % row_blocks * rows;
      const Index column = panels * across / column_blocks * PANEL;
      const Index end = smaller(p.columns, panels * (across + 1) / column_blocks * PANEL);
      const Block block = {task / column_blocks / row_blocks, row, smaller(rows, p.rows - row), column, end - column};
      multiply_block(p, block, workspace + omp_get_thread_num() * per_thread);
    }
  }
  return threads * per_thread;
}
