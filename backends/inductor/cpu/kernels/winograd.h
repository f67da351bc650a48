// A 3x3 convolution of stride 1 by Winograd's F(4x4, 3x3): 36 products for a patch of 4x4 outputs in place of 144.
// Always in float32, since the transforms magnify rounding errors. An output is exact only to the size of its patch's
// transform. Where that dwarfs it, as beside a huge pixel, it is drowned, and the patch is redone plainly.
#pragma once
#include <float.h>

#include "convolution.h"

constexpr Index POINTS = 36, CHANNEL_BLOCK = 64, CHUNK_PATCHES = 132;
constexpr Index STRIP_PATCHES = 16, STRIP_WIDTH = 4 * STRIP_PATCHES + 2 * LANES;

// The three transforms along one axis, for the points 0, 1, -1, 2, -2 and infinity.
INLINE void transform_input(float* to, Index to_step, const float* from, Index from_step) {
  Vector d[6];
  UNROLL for (int i = 0; i < 6; i++) d[i] = load(from + i * from_step);
  const Vector even_1 = multiply_add(-4, d[2], d[4]), odd_1 = multiply_add(-4, d[1], d[3]);
  const Vector even_2 = d[4] - d[2], odd_2 = d[3] - d[1];
  store(to, multiply_add(4, d[0], multiply_add(-5, d[2], d[4])));
  store(to + to_step, even_1 + odd_1);
  store(to + 2 * to_step, even_1 - odd_1);
  store(to + 3 * to_step, multiply_add(2, odd_2, even_2));
  store(to + 4 * to_step, multiply_add(-2, odd_2, even_2));
  store(to + 5 * to_step, multiply_add(4, d[1], multiply_add(-5, d[3], d[5])));
}

constexpr float FILTER_MATRIX[6][3] = {{0.25f, 0, 0},
                                       {-1.0f / 6, -1.0f / 6, -1.0f / 6},
                                       {-1.0f / 6, 1.0f / 6, -1.0f / 6},
                                       {1.0f / 24, 1.0f / 12, 1.0f / 6},
                                       {1.0f / 24, -1.0f / 12, 1.0f / 6},
                                       {0, 0, 1}};

INLINE void transform_filter(float* to, Index to_step, Vector a, Vector b, Vector c) {
  const Vector even_1 = (a + c) * splat(-1.0f / 6), even_2 = multiply_add(4, c, a) * splat(1.0f / 24);
  store(to, a * splat(0.25f));
  store(to + to_step, multiply_add(-1.0f / 6, b, even_1));
  store(to + 2 * to_step, multiply_add(1.0f / 6, b, even_1));
  store(to + 3 * to_step, multiply_add(1.0f / 12, b, even_2));
  store(to + 4 * to_step, multiply_add(-1.0f / 12, b, even_2));
  store(to + 5 * to_step, c);
}

INLINE void transform_output(float* to, Index to_step, const float* from, Index from_step, Vector bias) {
  Vector m[6];
  UNROLL for (int i = 0; i < 6; i++) m[i] = load(from + i * from_step);
  const Vector even_1 = m[1] + m[2] + bias, odd_1 = m[1] - m[2], even_2 = m[3] + m[4], odd_2 = m[3] - m[4];
  store(to, m[0] + even_1 + even_2);
  store(to + to_step, multiply_add(2, odd_2, odd_1) + bias);
  store(to + 2 * to_step, multiply_add(4, even_2, even_1));
  store(to + 3 * to_step, multiply_add(8, odd_2, odd_1) + m[5] + bias);
}

// Neighbouring patches in one row of one picture; y and x are those of the first output pixel.
struct Strip {
  Index item, y, x, patches;
};

INLINE Strip strip_at(const Convolution& p, Index patch, Index end) {
  const Index across = divide_up(p.out_width, 4), down = divide_up(p.out_height, 4);
  const Index patches = smaller(smaller(end - patch, across - patch % across), STRIP_PATCHES);
  return {patch / across / down, patch / across % down * 4, patch % across * 4, patches};
}

// Planes of one point each lie an odd number of cache lines apart, or they would all fall into the same cache set.
INLINE Index plane_size(Index floats) { return round_up(floats, 32) + 16; }

// Writes to[point][patch][CHANNEL_BLOCK] for one vector of channels.
NOINLINE void transform_strip(float* to, Index plane, const Convolution& p, const Strip& strip, Index channel) {
  alignas(64) float rows[LANES][STRIP_WIDTH], pixels[6][STRIP_WIDTH][LANES], half_done[6][6][LANES];
  const Index x = strip.x - p.padding_x, width = 4 * strip.patches + 2, channels = smaller(LANES, p.inputs - channel);
  const Index first = larger(x, 0), count = smaller(x + width, p.width) - first;
  Data planes[LANES];
  for (Index i = 0; i < channels; i++) planes[i] = p.input_plane(strip.item, channel + i);
  clear(rows[0], LANES * STRIP_WIDTH);
  for (Index row = 0; row < 6; row++) {
    const Index y = strip.y - p.padding_y + row;
    if (y < 0 || y >= p.height) {
      clear(pixels[row][0], width * LANES);
      continue;
    }
    for (Index i = 0; i < channels; i++) {
      const Data from = planes[i] + y * p.width + first;
      prefetch_run(from + p.width, count);
      read_floats(rows[i] + first - x, from, count);
    }
    for (Index i = 0; i < width; i += LANES) transpose(pixels[row][i], LANES, rows[0] + i, STRIP_WIDTH);
  }
  for (Index patch = 0; patch < strip.patches; patch++, to += CHANNEL_BLOCK) {
    for (Index i = 0; i < 6; i++)
      transform_input(half_done[0][i], 6 * LANES, pixels[0][4 * patch + i], STRIP_WIDTH * LANES);
    for (Index i = 0; i < 6; i++) transform_input(to + 6 * i * plane, plane, half_done[i][0], LANES);
  }
}

// Writes to[point][channel][PANEL] for one row of six points, which is as much as stays in the L2 cache.
NOINLINE void transform_filters(float* to, Index plane, const float* packed, Index channels, Index outputs, Index row) {
  const Vector top = splat(FILTER_MATRIX[row][0]), middle = splat(FILTER_MATRIX[row][1]),
               bottom = splat(FILTER_MATRIX[row][2]);
  for (Index channel = 0; channel < channels; channel++, packed += 9 * PANEL, to += PANEL) {
    for (int lane = 0; lane < round_up(outputs, PANEL / 2); lane += LANES) {
      Vector g[3];
      UNROLL for (int i = 0; i < 3; i++) {
        const float* column = packed + i * PANEL + lane;
        g[i] = multiply_add(top, load(column),
                            multiply_add(middle, load(column + 3 * PANEL), bottom * load(column + 6 * PANEL)));
      }
      transform_filter(to + lane, plane, g[0], g[1], g[2]);
    }
  }
}

// The most that each point along one axis is multiplied by on its way to an output.
constexpr float POINT_WEIGHTS[6] = {1, 1, 1, 8, 8, 1};

// No output of the patch is larger than this, bias aside, and none is wrong by much more than 2^-24 of it.
INLINE Vector output_bound(const float* sums, Index plane) {
  Vector bound = splat(0);
  UNROLL for (int row = 0; row < 6; row++) {
    Vector sum = splat(0);
    UNROLL for (int i = 0; i < 6; i++)
      sum = multiply_add(POINT_WEIGHTS[i], magnitude(load(sums + (6 * row + i) * plane)), sum);
    bound = multiply_add(POINT_WEIGHTS[row], sum, bound);
  }
  return bound;
}

// The bound is about 120 times an ordinary output. Any one output may be near zero by chance, so it takes most channels
// of a pixel, or four pixels of a channel, to be smaller than these shares of it.
constexpr float LEAST_OF_A_PIXEL = 1.0f / 1024, LEAST_OF_A_CHANNEL = 1.0f / 8192;

// Reads pixels[rows][STRIP_WIDTH][LANES].
INLINE bool is_drowned(const float* pixels, Index rows, Index columns, Index channels, Vector bound) {
  const Vector least_of_a_pixel = bound * splat(LEAST_OF_A_PIXEL);
  const Vector least_of_a_channel = bound * splat(LEAST_OF_A_CHANNEL);
  uint32_t drowned = lanes_below(splat(FLT_MAX), bound), once = 0, twice = 0, thrice = 0;
  for (Index row = 0; row < rows; row++) {
    for (Index column = 0; column < columns; column++) {
      const Vector size = magnitude(load(pixels + (row * STRIP_WIDTH + column) * LANES));
      const uint32_t tiny = lanes_below(size, least_of_a_channel);
      drowned |= (thrice & tiny) | uint32_t(4 * count_lanes(lanes_below(size, least_of_a_pixel)) >= 3 * channels);
      thrice |= twice & tiny, twice |= once & tiny, once |= tiny;
    }
  }
  return drowned;
}

// Reads sums[point][patch][PANEL] for one vector of channels, and marks the patches that are drowned.
NOINLINE void write_strip(const float* sums, Index plane, const Convolution& p, const Strip& strip, Index channel,
                          bool* drowned) {
  alignas(64) float rows[LANES][STRIP_WIDTH], pixels[4][STRIP_WIDTH][LANES], half_done[4][6][LANES], bias[LANES];
  const Index channels = smaller(LANES, p.outputs - channel), area = p.output_step();
  const Index count = smaller(4 * strip.patches, p.out_width - strip.x), height = smaller(4, p.out_height - strip.y);
  read_optional(bias, p.bias, channel, channels);
  for (Index patch = 0; patch < strip.patches; patch++, sums += PANEL) {
    for (Index i = 0; i < 6; i++) transform_output(half_done[0][i], 6 * LANES, sums + i * plane, 6 * plane, splat(0));
    for (Index i = 0; i < 4; i++) transform_output(pixels[i][4 * patch], LANES, half_done[i][0], LANES, load(bias));
    const Index width = smaller(4, count - 4 * patch);
    drowned[patch] |= is_drowned(pixels[0][4 * patch], height, width, channels, output_bound(sums, plane));
  }
  for (Index row = 0; row < height; row++) {
    for (Index i = 0; i < count; i += LANES) transpose(rows[0] + i, STRIP_WIDTH, pixels[row][i], LANES);
    const Data to = p.output_plane(strip.item, channel) + (strip.y + row) * p.out_width + strip.x;
    for (Index i = 0; i < channels; i++) write_floats(to + i * area, rows[i], count);
  }
}

// Patches go through in chunks, so that their transforms stay in the caches.
struct Chunks {
  Index patches, size, input_plane, sum_plane, filter_plane, input_floats, thread_floats;

  Chunks(const Convolution& p, Index threads) {
    patches = p.batch * divide_up(p.out_height, 4) * divide_up(p.out_width, 4);
    const Index to_fill_threads = smaller(divide_up(threads, divide_up(p.outputs, PANEL)), divide_up(patches, 12));
    size = divide_up(patches, larger(divide_up(patches, CHUNK_PATCHES), to_fill_threads));
    input_plane = plane_size(size * CHANNEL_BLOCK);
    sum_plane = plane_size(size * PANEL);
    filter_plane = plane_size(CHANNEL_BLOCK * PANEL);
    input_floats = divide_up(p.inputs, CHANNEL_BLOCK) * POINTS * input_plane;
    thread_floats = POINTS * sum_plane + 6 * filter_plane + 9 * CHANNEL_BLOCK * PANEL;
  }
};

NOINLINE void transform_chunk(float* to, const Convolution& p, const Chunks& chunks, Index first, Index channel) {
  const Index end = smaller(first + chunks.size, chunks.patches);
  to += channel / CHANNEL_BLOCK * POINTS * chunks.input_plane + channel % CHANNEL_BLOCK;
  for (Index patch = first; patch < end;) {
    const Strip strip = strip_at(p, patch, end);
    transform_strip(to + (patch - first) * CHANNEL_BLOCK, chunks.input_plane, p, strip, channel);
    patch += strip.patches;
  }
}

// Writes to[tap][pixel]: what each weight of one channel's filter is multiplied by in the strip's first patch.
INLINE void read_windows(float* to, const Convolution& p, const Strip& strip, Index channel) {
  float pixels[6][2 * LANES] = {};
  const Index x = strip.x - p.padding_x, first = larger(x, 0), count = smaller(x + 6, p.width) - first;
  const Data from = p.input_plane(strip.item, channel) + first;
  for (Index row = 0, y = strip.y - p.padding_y; row < 6; row++, y++)
    if (y >= 0 && y < p.height) read_floats(pixels[row] + first - x, from + y * p.width, count);
  for (Index tap = 0; tap < 9; tap++)
    for (Index row = 0; row < 4; row++, to += 4) memcpy(to, pixels[tap / 3 + row] + tap % 3, 4 * sizeof(float));
}

// One panel of output channels for these single patches, as the plain sum of products.
NOINLINE void redo_patches(const Convolution& p, const Strip* patches, Index count, Index output, float* sums,
                           float* packed) {
  alignas(64) float windows[CHANNEL_BLOCK * 9 * 16], bias[PANEL], run[LANES] = {};
  const Index outputs = smaller(PANEL, p.outputs - output), area = p.output_step();
  for (Index channel = 0; channel < p.inputs; channel += CHANNEL_BLOCK) {
    const Index channels = smaller(CHANNEL_BLOCK, p.inputs - channel);
    pack_transposed(packed, p.weight + (output * p.inputs + channel) * 9, p.inputs * 9, outputs, channels * 9, false);
    for (Index patch = 0; patch < count; patch++) {
      for (Index i = 0; i < channels; i++) read_windows(windows + i * 9 * 16, p, patches[patch], channel + i);
      multiply(sums + patch * 16 * PANEL, {windows, 1, 16, 0}, 16, packed, channels * 9, channel > 0, false);
    }
  }
  read_optional(bias, p.bias, output, outputs);
  for (const Strip* patch = patches; patch < patches + count; patch++, sums += 16 * PANEL) {
    const Data to = p.output_plane(patch->item, output) + patch->y * p.out_width + patch->x;
    for (Index i = 0; i < outputs; i++) {
      for (Index row = 0; row < smaller(4, p.out_height - patch->y); row++) {
        for (Index column = 0; column < 4; column++) run[column] = sums[(4 * row + column) * PANEL + i] + bias[i];
        write_floats(to + i * area + row * p.out_width, run, smaller(4, p.out_width - patch->x));
      }
    }
  }
}

// One panel of output channels for one chunk.
NOINLINE void convolve_chunk(const float* inputs, const Convolution& p, const Chunks& chunks, Index first, Index output,
                             float* workspace) {
  float *sums = workspace, *filters = sums + POINTS * chunks.sum_plane, *packed = filters + 6 * chunks.filter_plane;
  const Index end = smaller(first + chunks.size, chunks.patches), outputs = smaller(PANEL, p.outputs - output);
  const auto multiply_panel =
      outputs > PANEL / 2 ? multiply_tiles<Word::ONE_FLOAT> : multiply_tiles<Word::ONE_FLOAT, PANEL_VECTORS / 2>;
  for (Index channel = 0; channel < p.inputs; channel += CHANNEL_BLOCK) {
    const Index channels = smaller(CHANNEL_BLOCK, p.inputs - channel);
    const Data weight = p.weight + (output * p.inputs + channel) * 9;
    pack_transposed(packed, weight, p.inputs * 9, outputs, channels * 9, false);
    const Index next_count = 9 * smaller(CHANNEL_BLOCK, p.inputs - channel - channels);
    for (Index point = 0; point < POINTS; point++, inputs += chunks.input_plane) {
      for (Index row = point; row < outputs; row += POINTS)
        prefetch_run(weight + (row * p.inputs + channels) * 9, next_count);
      if (point % 6 == 0) transform_filters(filters, chunks.filter_plane, packed, channels, outputs, point / 6);
      const Left left = {inputs, CHANNEL_BLOCK, 1, 4 * TILE_ROWS * CHANNEL_BLOCK};
      multiply_panel(sums + point * chunks.sum_plane, left, end - first, filters + point % 6 * chunks.filter_plane,
                     channels, channel > 0);
    }
  }
  bool drowned[CHUNK_PATCHES] = {};
  for (Index lane = 0; lane < outputs; lane += LANES) {
    for (Index patch = first; patch < end;) {
      const Strip strip = strip_at(p, patch, end);
      write_strip(sums + (patch - first) * PANEL + lane, chunks.sum_plane, p, strip, output + lane,
                  drowned + patch - first);
      patch += strip.patches;
    }
  }
  Strip to_redo[CHUNK_PATCHES];
  Index count = 0;
  for (Index patch = first; patch < end; patch++)
    if (drowned[patch - first]) to_redo[count++] = strip_at(p, patch, patch + 1);
  if (count) redo_patches(p, to_redo, count, output, sums, packed);
}

// The padding must be 0 or 1.
KERNEL kiln_winograd(const Convolution& p, float* workspace, Index threads) {
  const Chunks chunks(p, threads);
  const Index panels = divide_up(p.outputs, PANEL), vectors = divide_up(p.inputs, LANES);
  const Index count = divide_up(chunks.patches, chunks.size), at_once = smaller(count, divide_up(4 * threads, panels));
  if (workspace) {
#pragma omp parallel num_threads(int(threads))
    for (Index first = 0; first < count; first += at_once) {
      float* own = workspace + at_once * chunks.input_floats + omp_get_thread_num() * chunks.thread_floats;
      const Index taken = smaller(at_once, count - first);
#pragma omp for
      for (Index task = 0; task < taken * vectors; task++) {
        const Index chunk = task / vectors;
        transform_chunk(workspace + chunk * chunks.input_floats, p, chunks, (first + chunk) * chunks.size,
                        task % vectors * LANES);
      }
#pragma omp for schedule(dynamic)
      for (Index task = 0; task < taken * panels; task++) {
        const Index chunk = task / panels;
        convolve_chunk(workspace + chunk * chunks.input_floats, p, chunks, (first + chunk) * chunks.size,
                       task % panels * PANEL, own);
      }
    }
  }
  return at_once * chunks.input_floats + threads * chunks.thread_floats;
}
