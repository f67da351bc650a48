// The matrix product that all kernels share. It works on 32-bit words: a float, with `pairs` two bfloat16 numbers, or
// several small integers, whose sums are integers too.
#pragma once
#include <omp.h>

#include "rows.h"

#ifdef _WIN32
#define KERNEL extern "C" __declspec(dllexport) Index
#else
#define KERNEL extern "C" __attribute__((visibility("default"))) Index
#endif

constexpr Index CACHE_LINE_WORDS = 16;

// A tile of sums fills three quarters of the vector registers.
constexpr int TILE_ROWS = 6, PANEL_VECTORS = LANES / 4, PANEL = PANEL_VECTORS * LANES;

#ifdef KILN_BF16
INLINE bool works_in_pairs(Type type) { return type == BFLOAT16; }
#else
INLINE bool works_in_pairs(Type) { return false; }
#endif

INLINE Index words_in(Index count, bool pairs) { return pairs ? (count + 1) / 2 : count; }

// The left side of a product, read one word at a time.
struct Left {
  const float* words;
  Index row_step, depth_step;
  // Rows that come from beyond the L2 cache are fetched this many words ahead, and the next tile's sums with them.
  Index ahead;
};

enum class Word { ONE_FLOAT, PAIR, INTEGERS };

template <int ROWS, Word WORD, int VECTORS>
NOINLINE void multiply_tile(float* sums, const Left& left, const float* panel, Index depth, bool accumulate) {
  Vector tile[ROWS][VECTORS];
  const float* words = left.words;
  const Index row_step = left.row_step, depth_step = left.depth_step;
  UNROLL for (int row = 0; row < ROWS; row++) {
    UNROLL for (int i = 0; i < VECTORS; i++) tile[row][i] = splat(0);
  }
  const Index run = left.ahead ? CACHE_LINE_WORDS : depth;
  for (Index done = 0; done < depth; done += run) {
    if (left.ahead) {
      const float* next_sums = sums + ROWS * PANEL + (done % PANEL) * ROWS;
      UNROLL for (int row = 0; row < ROWS; row++) {
        prefetch(words + left.ahead + row * row_step);
        prefetch(next_sums + CACHE_LINE_WORDS * row);
      }
    }
    for (const float* end = panel + smaller(run, depth - done) * PANEL; panel < end;
         panel += PANEL, words += depth_step) {
      Vector right[VECTORS];
      UNROLL for (int i = 0; i < VECTORS; i++) right[i] = load(panel + i * LANES);
      UNROLL for (int row = 0; row < ROWS; row++) {
        const Vector word = splat(words[row * row_step]);
        UNROLL for (int i = 0; i < VECTORS; i++) {
#ifdef KILN_BF16
          if (WORD == Word::PAIR) tile[row][i] = multiply_add_pairs(word, right[i], tile[row][i]);
#endif
          if (WORD == Word::ONE_FLOAT) tile[row][i] = multiply_add(word, right[i], tile[row][i]);
          if (WORD == Word::INTEGERS) tile[row][i] = multiply_add_integers(word, right[i], tile[row][i]);
        }
      }
    }
  }
  UNROLL for (int row = 0; row < ROWS; row++) {
    UNROLL for (int i = 0; i < VECTORS; i++) {
      float* sum = sums + row * PANEL + i * LANES;
      if (!accumulate)
        store(sum, tile[row][i]);
      else
        store(sum, WORD == Word::INTEGERS ? add_integers(tile[row][i], load(sum)) : tile[row][i] + load(sum));
    }
  }
}

// Only the first VECTORS of each row of the panel are multiplied.
template <Word WORD, int VECTORS = PANEL_VECTORS>
static void multiply_tiles(float* sums, Left left, Index rows, const float* panel, Index depth, bool accumulate) {
  using Tile = void (*)(float*, const Left&, const float*, Index, bool);
  static constexpr Tile tiles[] = {multiply_tile<1, WORD, VECTORS>, multiply_tile<2, WORD, VECTORS>,
                                   multiply_tile<3, WORD, VECTORS>, multiply_tile<4, WORD, VECTORS>,
                                   multiply_tile<5, WORD, VECTORS>, multiply_tile<6, WORD, VECTORS>};
  while (rows > 0) {
    // A tile of one or two rows has too few sums to hide the latency of each.
    const Index taken = rows == TILE_ROWS + 1 || rows == TILE_ROWS + 2 ? 4 : smaller(rows, TILE_ROWS);
    tiles[taken - 1](sums, left, panel, depth, accumulate);
    rows -= taken, sums += taken * PANEL, left.words += taken * left.row_step;
  }
}

// sums[rows][PANEL] = left[rows][depth] * panel[depth][PANEL], or with `accumulate` +=.
NOINLINE void multiply(float* sums, Left left, Index rows, const float* panel, Index depth, bool accumulate,
                       bool pairs) {
#ifdef KILN_BF16
  if (pairs) return multiply_tiles<Word::PAIR>(sums, left, rows, panel, depth, accumulate);
#endif
  multiply_tiles<Word::ONE_FLOAT>(sums, left, rows, panel, depth, accumulate);
}

// Writes whole vectors: the last one ends in zeros.
NOINLINE void read_words(float* to, Data from, Index count, bool pairs) {
  if (!pairs) return read_floats(to, from, count);
  if (from.type == BFLOAT16) {
    store(to + (count - 1) / (2 * LANES) * LANES, splat(0));
    memcpy(to, from.bytes, count * 2);
    return;
  }
  const Data halves = {reinterpret_cast<char*>(to), BFLOAT16};
  const Index whole = count / (2 * LANES) * (2 * LANES);
  with_constant_type(from, [&](Data values) {
    for (Index i = 0; i < whole; i += LANES) store(halves + i, load(values + i));
  });
  if (whole < count) {
    float rest[2 * LANES] = {};
    read_floats(rest, from + whole, count - whole);
    write_floats(halves + whole, rest, 2 * LANES);
  }
}

// Turns two rows of floats into one row of words.
INLINE void join_rows(float* to, const float* first, const float* second, Index count) {
#ifdef KILN_BF16
  for (Index i = 0; i < count; i += LANES) store(to + i, to_pairs(load(first + i), load(second + i)));
#endif
}

constexpr Index PACKED_RUN = 512, ROWS_AHEAD = 2;

// Makes up to PANEL rows of a matrix the columns of a panel, whose depth is rounded up to whole vectors.
// `read(to, row, first, count)` turns a run of a row into at most PACKED_RUN words.
template <typename Read>
INLINE void pack_rows(float* panel, Index rows, Index count, Index per_word, Read read) {
  constexpr Index STAGED_STEP = PACKED_RUN + LANES;
  alignas(64) float staged[LANES * STAGED_STEP];
  const Index run_count = per_word * PACKED_RUN;
  for (Index first = 0; first < PANEL; first += LANES) {
    for (Index done = 0; done < count; done += run_count) {
      const Index taken = smaller(count - done, run_count), words = divide_up(taken, per_word);
      for (Index row = first; row < first + LANES; row++) {
        float* to = staged + (row - first) * STAGED_STEP;
        if (row < rows)
          read(to, row, done, taken);
        else
          clear(to, round_up(words, LANES));
      }
      float* columns = panel + done / per_word * PANEL + first;
      for (Index word = 0; word < words; word += LANES)
        transpose(columns + word * PANEL, PANEL, staged + word, STAGED_STEP);
    }
  }
}

NOINLINE void pack_transposed(float* panel, Data matrix, Index row_step, Index rows, Index count, bool pairs) {
  pack_rows(panel, rows, count, pairs ? 2 : 1, [&](float* to, Index row, Index first, Index taken) {
    if (row + ROWS_AHEAD < rows) prefetch_run(matrix + (row + ROWS_AHEAD) * row_step + first, taken);
    read_words(to, matrix + row * row_step + first, taken, pairs);
  });
}
