// Reads GGUF's block formats, as backends/ops/gguf_blocks.py does: with each product rounded to float16.
#pragma once
#include "rows.h"

using Bytes = const uint8_t*;

INLINE Vector as_half(Vector value) { return from_float16(to_float16(value)); }

// Eight scales and eight offsets share twelve bytes. The last four of each borrow the top bits of the first.
INLINE Vector six_bits(Bytes block, Index index, bool is_offset) {
  const int own = block[4 + 4 * is_offset + index % 4], shared = block[12 + index % 4] >> 4 * is_offset;
  return splat(float(index < 4 ? own & 63 : (shared & 15) | (own >> 6 << 4)));
}

// The 32 weights of a row from 32 * `run` on.
template <Type TYPE>
INLINE void unpack_run(float* to, Bytes row, Index run) {
  const Index part = run % 8;
  if (TYPE == Q8_0 || TYPE == Q4_0) {
    const Bytes block = row + run * (TYPE == Q8_0 ? 34 : 18);
    UNROLL for (Index i = 0; i < 32; i += LANES) {
      const Vector numbers =
          TYPE == Q8_0 ? load_int8(block + 2 + i) : load_field(block + 2 + i % 16, i / 16 * 4, 4) - splat(8);
      store(to + i, as_half(splat_float16(block) * numbers));
    }
  } else if (TYPE == Q6_K) {
    const Bytes block = row + run / 8 * 210;
    UNROLL for (Index i = 0; i < 32; i += LANES) {
      const Vector low = load_field(block + part / 4 * 64 + part % 2 * 32 + i, part % 4 / 2 * 4, 4);
      const Vector high = load_field(block + 128 + part / 4 * 32 + i, part % 4 * 2, 2);
      const Vector scale = as_half(splat_float16(block + 208) * splat(int8_t(block[192 + 2 * part + i / 16])));
      store(to + i, as_half(scale * multiply_add(16, high, low - splat(32))));
    }
  } else {
    const Bytes block = row + run / 8 * (TYPE == Q4_K ? 144 : 176);
    const Vector scale = as_half(splat_float16(block) * six_bits(block, part, false));
    const Vector offset = as_half(splat_float16(block + 2) * six_bits(block, part, true));
    UNROLL for (Index i = 0; i < 32; i += LANES) {
      Vector numbers = load_field(block + (TYPE == Q4_K ? 16 : 48) + part / 2 * 32 + i, part % 2 * 4, 4);
      if (TYPE == Q5_K) numbers = multiply_add(16, load_field(block + 16 + i, part, 1), numbers);
      store(to + i, as_half(as_half(scale * numbers) - offset));
    }
  }
}

template <Type TYPE>
NOINLINE void unpack_range(float* to, Bytes row, Index first, Index count) {
  for (Index at = first, end = first + count; at < end;) {
    const Index taken = smaller(32 - at % 32, end - at);
    if (taken == 32) {
      unpack_run<TYPE>(to, row, at / 32);
    } else {
      float run[32];
      unpack_run<TYPE>(run, row, at / 32);
      memcpy(to, run + at % 32, taken * sizeof(float));
    }
    at += taken, to += taken;
  }
}

// `first` and `count` are whole vectors.
INLINE void read_gguf(float* to, Data matrix, Index width, Index row, Index first, Index count) {
  static constexpr struct {
    void (*unpack)(float*, Bytes, Index, Index);
    Index bytes_for_256;
  } formats[] = {{unpack_range<Q8_0>, 272}, {unpack_range<Q4_0>, 144}, {unpack_range<Q4_K>, 144},
                 {unpack_range<Q5_K>, 176}, {unpack_range<Q6_K>, 210}};
  const auto& format = formats[matrix.type - Q8_0];
  format.unpack(to, reinterpret_cast<Bytes>(matrix.bytes) + row * width * format.bytes_for_256 / 256, first, count);
}
