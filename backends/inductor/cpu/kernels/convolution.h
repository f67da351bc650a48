// Any ungrouped, undilated 2D convolution of contiguous tensors, as the product of the weight and the input's patches.
#pragma once
#include "product.h"

constexpr Index LONGEST_STRIDE = 32;  // as in calls.py

struct Convolution {
  Data out, input, weight, bias;
  Index batch, inputs, height, width, outputs, out_height, out_width;
  Index kernel_height, kernel_width, stride_y, stride_x, padding_y, padding_x;
  // Only Winograd's kernel takes a video. Each output frame is then an item of the batch, and each of the `depth` input
  // frames that it is made from counts among its `inputs`.
  Index out_frames, depth;

  Data input_plane(Index item, Index channel) const {
    const Index video = item / out_frames, frame = item % out_frames + channel % depth;
    return input + ((video * inputs + channel) / depth * (out_frames + depth - 1) + frame) * height * width;
  }
  Index output_step() const { return out_frames * out_height * out_width; }
  Data output_plane(Index item, Index channel) const {
    return out + (item / out_frames * outputs + channel) * output_step() + item % out_frames * out_height * out_width;
  }
};

// What one weight of a filter is multiplied by, for `count` output pixels from `pixel` on.
NOINLINE void read_patches(float* to, const Convolution& p, Index item, Index tap, Index pixel, Index count) {
  const Index area = p.kernel_height * p.kernel_width;
  const Data plane = p.input + (item * p.inputs + tap / area) * p.height * p.width;
  if (count < PANEL) clear(to, PANEL);
  if (area * p.stride_y * p.stride_x == 1 && p.padding_y + p.padding_x == 0) {
    prefetch_run(plane + 8 * p.height * p.width + pixel, count);
    return read_floats(to, plane + pixel, count);
  }
  const Index dy = tap % area / p.kernel_width - p.padding_y, dx = tap % p.kernel_width - p.padding_x;
  const Index stride = p.stride_x;
  float run[PANEL * LONGEST_STRIDE + LANES];
  for (Index row = pixel / p.out_width, column = pixel % p.out_width; count > 0; column = 0, row++) {
    const Index y = row * p.stride_y + dy, x = column * stride + dx, taken = smaller(count, p.out_width - column);
    const Index span = (taken - 1) * stride + 1, first = larger(x, 0), end = smaller(x + span, p.width);
    const bool is_inside = y >= 0 && y < p.height && end > first;
    if (!is_inside || end - first < span) clear(run, span);
    if (is_inside) read_floats(run + first - x, plane + y * p.width + first, end - first);
    if (stride == 1)
      memcpy(to, run, taken * sizeof(float));
    else
      for (Index i = 0; i < taken; i++) to[i] = run[i * stride];
    to += taken, count -= taken;
  }
}

static void pack_patches(float* panel, const void* right, Index item, Index pixel, Index pixels, Index start,
                         Index count, bool pairs) {
  const Convolution& p = *static_cast<const Convolution*>(right);
  for (Index tap = start, end = start + count; tap < end; tap++, panel += PANEL) {
    read_patches(panel, p, item, tap, pixel, pixels);
    if (!pairs) continue;
    alignas(64) float second[PANEL] = {};
    if (++tap < end) read_patches(second, p, item, tap, pixel, pixels);
    join_rows(panel, panel, second, PANEL);
  }
}

KERNEL kiln_convolution(const Convolution& p, float* workspace, Index threads) {
  const Index pixels = p.out_height * p.out_width, taps = p.inputs * p.kernel_height * p.kernel_width;
  const bool pairs = works_in_pairs(p.input.type);
  return multiply_blocks({p.out, p.weight, p.bias, {}, p.batch, p.outputs, pixels, taps, pairs, pack_patches, &p},
                         workspace, threads);
}
