// Reads and writes runs of numbers in the types that tensors are stored in.
#pragma once
#include "vector.h"

// In the order of `_TYPES` in calls.py. Only gguf.h reads those from Q8_0 on.
enum Type : Index { FLOAT32, BFLOAT16, FLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, INT8, Q8_0, Q4_0, Q4_K, Q5_K, Q6_K };

INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }
INLINE Index larger(Index a, Index b) { return a < b ? b : a; }
INLINE Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index round_up(Index a, Index b) { return divide_up(a, b) * b; }
INLINE Index size_of(Type type) { return type == FLOAT32 ? 4 : type <= FLOAT16 ? 2 : 1; }

// A place in a tensor. Null for an optional tensor that is absent.
struct Data {
  char* bytes;
  Type type;
  Data operator+(Index elements) const { return {bytes + elements * size_of(type), type}; }
};

INLINE Data floats_at(float* values) { return {reinterpret_cast<char*>(values), FLOAT32}; }

INLINE void prefetch_run(Data from, Index count) {
  for (Index byte = 0; byte < count * size_of(from.type); byte += 64) prefetch(from.bytes + byte);
}

INLINE Vector load(Data from) {
  if (from.type == FLOAT32) return load(reinterpret_cast<const float*>(from.bytes));
  if (from.type == BFLOAT16) return from_bfloat16(load_halves(from.bytes));
  if (from.type == FLOAT16) return from_float16(load_halves(from.bytes));
  if (from.type == INT8) return load_int8(from.bytes);
  return from.type == FLOAT8_E4M3 ? load_float8_e4m3(from.bytes) : load_float8_e5m2(from.bytes);
}

INLINE void store(Data to, Vector value) {
  if (to.type == FLOAT32)
    store(reinterpret_cast<float*>(to.bytes), value);
  else
    store_halves(to.bytes, to.type == BFLOAT16 ? to_bfloat16(value) : to_float16(value));
}

// Gives the commonest types a copy of `loop` each, in which no load has to ask for the type.
template <typename Loop>
FLATTEN void with_constant_type(Data data, Loop loop) {
  if (data.type == BFLOAT16)
    loop(Data{data.bytes, BFLOAT16});
  else if (data.type == FLOAT32)
    loop(Data{data.bytes, FLOAT32});
  else
    loop(data);
}

// Writes whole vectors: the last one ends in zeros.
NOINLINE void read_floats(float* to, Data from, Index count) {
  const Index step = LANES * size_of(from.type);
  for (; count >= LANES; count -= LANES, to += LANES, from.bytes += step) store(to, load(from));
  if (count > 0) {
    char rest[sizeof(Vector)] = {};
    memcpy(rest, from.bytes, count * size_of(from.type));
    store(to, load(Data{rest, from.type}));
  }
}

// Reads whole vectors.
NOINLINE void write_floats(Data to, const float* from, Index count) {
  const Index step = LANES * size_of(to.type);
  for (; count >= LANES; count -= LANES, from += LANES, to.bytes += step) store(to, load(from));
  if (count > 0) {
    char rest[sizeof(Vector)];
    store(Data{rest, to.type}, load(from));
    memcpy(to.bytes, rest, count * size_of(to.type));
  }
}

INLINE void clear(float* to, Index count) { memset(to, 0, count * sizeof(float)); }

// Zero for an absent tensor.
INLINE void read_optional(float* to, Data from, Index start, Index count) {
  if (from.bytes)
    read_floats(to, from + start, count);
  else
    clear(to, round_up(count, LANES));
}
