// Attention with a running softmax, whose memory grows linearly with the tokens.
// Queries lie across the lanes, so the softmax needs no sums within a vector and a head may have any width.
#pragma once
#include <float.h>

#include "tile.h"

struct Heads {
  Data data;
  Index batch_step, head_step, token_step;
};

// The scale must be positive. `out` is contiguous [batch][queries][heads][value_width].
// The optional mask has a row of keys for each query, which is added to its scaled scores.
struct Attention {
  Data out;
  Heads q, k, v, mask;
  Index batch, heads, queries, keys, width, value_width, upcast;
  double scale;
};

constexpr Index KEY_BLOCK = 96;

// One head's keys as [key][word] and its values as [word][channel], where a word spans two keys if `pairs`.
struct PackedHead {
  bool pairs;
  Index words, key_step, value_step, values_start, floats;

  explicit PackedHead(const Attention& p) {
    pairs = works_in_pairs(p.q.data.type) && !p.upcast;
    words = words_in(p.width, pairs);
    key_step = round_up(words, LANES);
    value_step = round_up(p.value_width, LANES);
    values_start = p.keys * key_step;
    floats = values_start + words_in(p.keys, pairs) * value_step;
  }
};

INLINE Data token_of(const Heads& tensor, const Attention& p, Index head, Index token) {
  return tensor.data + head / p.heads * tensor.batch_step + head % p.heads * tensor.head_step +
         token * tensor.token_step;
}

NOINLINE void pack_keys(float* to, const Attention& p, const PackedHead& layout, Index head, Index first,
                        float* second) {
  const Data keys = token_of(p.k, p, head, 0), values = token_of(p.v, p, head, 0);
  const Index end = smaller(first + KEY_BLOCK, p.keys);
  for (Index key = first; key < end; key++) {
    prefetch_run(keys + (key + 4) * p.k.token_step, p.width);
    prefetch_run(values + (key + 4) * p.v.token_step, p.value_width);
    read_words(to + key * layout.key_step, keys + key * p.k.token_step, p.width, layout.pairs);
  }
  for (Index key = first; key < end; key++) {
    float* row = to + layout.values_start + words_in(key, layout.pairs) * layout.value_step;
    read_floats(row, values + key * p.v.token_step, p.value_width);
    if (!layout.pairs) continue;
    if (++key < end)
      read_floats(second, values + key * p.v.token_step, p.value_width);
    else
      clear(second, layout.value_step);
    join_rows(row, row, second, layout.value_step);
  }
}

// Scales a block of scores and adds their part of the mask.
NOINLINE void apply_mask(float* scores, Data mask, Index query_step, Index queries, Index keys, float scale) {
  alignas(64) float bias[KEY_BLOCK * PANEL];
  if (query_step == 0)
    read_floats(bias, mask, keys);
  else
    pack_transposed(bias, mask, query_step, queries, keys, false);
  for (Index key = 0; key < keys; key++) {
    UNROLL for (int i = 0; i < PANEL_VECTORS; i++) {
      const Index at = key * PANEL + i * LANES;
      store(scores + at, multiply_add(scale, load(scores + at), query_step == 0 ? splat(bias[key]) : load(bias + at)));
    }
  }
}

struct Softmax {
  Vector peak[PANEL_VECTORS], total[PANEL_VECTORS];
};

// Turns a block of scores into weights, and brings the sums so far to the same peak.
NOINLINE void weigh(float* scores, Index keys, Softmax& softmax, float* sums, Index channels, float scale) {
  Vector peak[PANEL_VECTORS], total[PANEL_VECTORS], decay[PANEL_VECTORS];
  UNROLL for (int i = 0; i < PANEL_VECTORS; i++) peak[i] = softmax.peak[i];
  for (Index key = 0; key < keys; key++)
    UNROLL for (int i = 0; i < PANEL_VECTORS; i++) peak[i] = maximum(peak[i], load(scores + key * PANEL + i * LANES));
  UNROLL for (int i = 0; i < PANEL_VECTORS; i++) {
    decay[i] = power_of_two((softmax.peak[i] - peak[i]) * splat(scale));
    softmax.peak[i] = peak[i];
    total[i] = splat(0);
  }
  for (Index key = 0; key < keys; key++, scores += PANEL) UNROLL for (int i = 0; i < PANEL_VECTORS; i++) {
      const Vector weight = power_of_two((load(scores + i * LANES) - peak[i]) * splat(scale));
      total[i] = total[i] + weight;
      store(scores + i * LANES, weight);
    }
  UNROLL for (int i = 0; i < PANEL_VECTORS; i++) softmax.total[i] = multiply_add(softmax.total[i], decay[i], total[i]);
  for (Index channel = 0; channel < channels; channel++, sums += PANEL)
    UNROLL for (int i = 0; i < PANEL_VECTORS; i++) store(sums + i * LANES, load(sums + i * LANES) * decay[i]);
}

NOINLINE void attend(const float* packed, const Attention& p, const PackedHead& layout, Index head, Index query,
                     float* workspace) {
  alignas(64) float scores[KEY_BLOCK * PANEL], totals[PANEL];
  float *queries = workspace, *sums = queries + layout.key_step * PANEL, *rows = sums + layout.value_step * PANEL;
  const Index count = smaller(PANEL, p.queries - query);
  const bool is_masked = p.mask.data.bytes;
  const float scale_in_base_two = float((is_masked ? 1 : p.scale) * 1.4426950408889634);
  pack_transposed(queries, token_of(p.q, p, head, query), p.q.token_step, count, p.width, layout.pairs);
  clear(sums, layout.value_step * PANEL);
  Softmax softmax;
  for (Index i = 0; i < PANEL_VECTORS; i++) softmax.peak[i] = splat(-FLT_MAX), softmax.total[i] = splat(0);

  for (Index first = 0; first < p.keys; first += KEY_BLOCK) {
    const Index keys = smaller(KEY_BLOCK, p.keys - first), depth = words_in(keys, layout.pairs);
    multiply(scores, {packed + first * layout.key_step, layout.key_step, 1, 0}, keys, queries, layout.words, false,
             layout.pairs);
    if (is_masked)
      apply_mask(scores, token_of(p.mask, p, head, query) + first, p.mask.token_step, count, keys, float(p.scale));
    weigh(scores, keys, softmax, sums, p.value_width, scale_in_base_two);
    if (layout.pairs) {
      if (keys % 2) clear(scores + keys * PANEL, PANEL);
      for (Index i = 0; i < depth; i++)
        join_rows(scores + i * PANEL, scores + 2 * i * PANEL, scores + (2 * i + 1) * PANEL, PANEL);
    }
    const float* values = packed + layout.values_start + words_in(first, layout.pairs) * layout.value_step;
    multiply(sums, {values, 1, layout.value_step, 0}, p.value_width, scores, depth, true, layout.pairs);
  }

  for (Index i = 0; i < PANEL_VECTORS; i++) store(totals + i * LANES, softmax.total[i]);
  for (Index lane = 0; lane < count; lane += LANES) {
    for (Index i = 0; i < layout.value_step; i += LANES)
      transpose(rows + i, layout.value_step, sums + i * PANEL + lane, PANEL);
    for (Index token = lane; token < smaller(lane + LANES, count); token++) {
      float* row = rows + (token - lane) * layout.value_step;
      // The highest score weighs 1, so a smaller total means that all keys are masked out. torch then gives zeros.
      const Vector factor = splat(totals[token] < 0.5f ? 0 : 1 / totals[token]);
      for (Index i = 0; i < layout.value_step; i += LANES) store(row + i, load(row + i) * factor);
      const Index place = (head / p.heads * p.queries + query + token) * p.heads + head % p.heads;
      write_floats(p.out + place * p.value_width, row, p.value_width);
    }
  }
}

KERNEL kiln_attention(const Attention& p, float* workspace, Index threads) {
  const PackedHead layout(p);
  const Index heads = p.batch * p.heads, key_blocks = divide_up(p.keys, KEY_BLOCK),
              panels = divide_up(p.queries, PANEL);
  const Index at_once = smaller(heads, divide_up(32 * threads, panels));
  const Index per_thread = layout.key_step * PANEL + layout.value_step * (PANEL + LANES);
  if (workspace) {
#pragma omp parallel num_threads(int(threads))
    for (Index first = 0; first < heads; first += at_once) {
      float* own = workspace + at_once * layout.floats + omp_get_thread_num() * per_thread;
      const Index taken = smaller(at_once, heads - first);
#pragma omp for
      for (Index task = 0; task < taken * key_blocks; task++) {
        const Index head = task / key_blocks;
        pack_keys(workspace + head * layout.floats, p, layout, first + head, task % key_blocks * KEY_BLOCK, own);
      }
#pragma omp for schedule(dynamic)
      for (Index task = 0; task < taken * panels; task++) {
        const Index head = task / panels;
        attend(workspace + head * layout.floats, p, layout, first + head, task % panels * PANEL, own);
      }
    }
  }
  return at_once * layout.floats + threads * per_thread;
}
