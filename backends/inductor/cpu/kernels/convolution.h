// Any ungrouped, undilated 2D convolution of contiguous tensors, as the product of the weight and the input's patches.
#pragma once
#include "product.h"

struct Convolution {
  Data out, input, weight, bias;
  Index batch, inputs, height, width, outputs, out_height, out_width;
  Index kernel_height, kernel_width, stride_y, stride_x, padding_y, padding_x;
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
  constexpr Index RUN = 256;
  float run[RUN];
  while (count > 0) {
    const Index y = pixel / p.out_width * p.stride_y + dy, column = pixel % p.out_width, x = column * p.stride_x + dx;
    const Index taken = smaller(smaller(count, p.out_width - column), divide_up(RUN, p.stride_x));
    const Index first = larger(x, 0), end = y < 0 || y >= p.height ? first : smaller(x + (taken - 1) * p.stride_x + 1, p.width);
    if (end > first) read_floats(run, plane + y * p.width + first, end - first);
    for (Index i = 0, at = x; i < taken; i++, at += p.stride_x) to[i] = at >= first && at < end ? run[at - first] : 0;
    to += taken, pixel += taken, count -= taken;
  }
}

static void pack_patches(float* panel, const void* right, Index item, Index pixel, Index pixels, Index start, Index count, bool pairs) {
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
  return multiply_blocks({p.out, p.weight, p.bias, {}, p.batch, p.outputs, pixels, taps, pairs, pack_patches, &p}, workspace, threads);
}
