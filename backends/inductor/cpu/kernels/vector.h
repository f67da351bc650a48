// One vector of floats, in AVX-512 or AVX2. No other file names an instruction.
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#ifdef _MSC_VER
#define INLINE static __forceinline
#define NOINLINE static __declspec(noinline)
#define FLATTEN INLINE
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define FLATTEN static __attribute__((flatten))
#define UNROLL _Pragma("GCC unroll 16")
#endif

using Index = int64_t;

#ifdef KILN_AVX512
#define OP(name) _mm512_##name
#define BITS(name) _mm512_##name##_si512
#define HALF_OP(name) _mm256_##name
#define HALF_BITS(name) _mm256_##name##_si256
using Floats = __m512;
using Integers = __m512i;
using Halves = __m256i;
#else
#define OP(name) _mm256_##name
#define BITS(name) _mm256_##name##_si256
#define HALF_OP(name) _mm_##name
#define HALF_BITS(name) _mm_##name##_si128
using Floats = __m256;
using Integers = __m256i;
using Halves = __m128i;
#endif

constexpr int LANES = sizeof(Floats) / sizeof(float);

// A struct, because MSVC's vector types have no operators.
struct Vector {
  Floats lanes;
};

#ifdef KILN_AVX512
INLINE Vector from_bits(Integers bits) { return {_mm512_castsi512_ps(bits)}; }
#else
INLINE Vector from_bits(Integers bits) { return {_mm256_castsi256_ps(bits)}; }
#endif
INLINE Integers bits_of(Vector value) { return BITS(castps)(value.lanes); }
INLINE Vector splat_bits(uint32_t bits) { return from_bits(OP(set1_epi32)(int(bits))); }
INLINE Vector splat(float value) { return {OP(set1_ps)(value)}; }
INLINE Vector load(const float* from) { return {OP(loadu_ps)(from)}; }
INLINE void store(float* to, Vector value) { OP(storeu_ps)(to, value.lanes); }
INLINE Vector operator+(Vector a, Vector b) { return {OP(add_ps)(a.lanes, b.lanes)}; }
INLINE Vector operator-(Vector a, Vector b) { return {OP(sub_ps)(a.lanes, b.lanes)}; }
INLINE Vector operator*(Vector a, Vector b) { return {OP(mul_ps)(a.lanes, b.lanes)}; }
INLINE Vector operator/(Vector a, Vector b) { return {OP(div_ps)(a.lanes, b.lanes)}; }
INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return {OP(fmadd_ps)(a.lanes, b.lanes, c.lanes)}; }
INLINE Vector multiply_add(float a, Vector b, Vector c) { return multiply_add(splat(a), b, c); }
// Gives `b` where it is NaN.
INLINE Vector maximum(Vector a, Vector b) { return {OP(max_ps)(a.lanes, b.lanes)}; }
INLINE void prefetch(const void* address) { _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T1); }

INLINE float sum_of_lanes(Vector value) {
  float lanes[LANES], sum = 0;
  store(lanes, value);
  for (float lane : lanes) sum += lane;
  return sum;
}

// For x up to 126. It stops at 2^-100, since products with smaller numbers would be denormal, and slow.
INLINE Vector power_of_two(Vector x) {
  x = maximum(splat(-100), x);
  const Vector shifter = splat(12582912.0f + 127);  // adding it leaves the biased, rounded exponent in the low bits
  const Vector shifted = x + shifter, fraction = x - (shifted - shifter);
  Vector series = splat(1.3266970e-3f);
  series = multiply_add(series, fraction, splat(9.6754599e-3f));
  series = multiply_add(series, fraction, splat(5.5507425e-2f));
  series = multiply_add(series, fraction, splat(2.4022122e-1f));
  series = multiply_add(series, fraction, splat(6.9314694e-1f));
  series = multiply_add(series, fraction, splat(1.0f));
  return series * from_bits(OP(slli_epi32)(bits_of(shifted), 23));
}

INLINE Halves load_halves(const void* from) { return HALF_BITS(loadu)(static_cast<const Halves*>(from)); }
INLINE void store_halves(void* to, Halves value) { HALF_BITS(storeu)(static_cast<Halves*>(to), value); }
INLINE Vector from_float16(Halves bits) { return {OP(cvtph_ps)(bits)}; }
INLINE Halves to_float16(Vector value) { return OP(cvtps_ph)(value.lanes, _MM_FROUND_TO_NEAREST_INT); }
INLINE Vector from_bfloat16(Halves bits) { return from_bits(OP(slli_epi32)(OP(cvtepu16_epi32)(bits), 16)); }

INLINE __m128i load_bytes(const void* from) {
  __m128i bytes = _mm_setzero_si128();
  memcpy(&bytes, from, LANES);
  return bytes;
}

INLINE Vector load_int8(const void* from) { return {OP(cvtepi32_ps)(OP(cvtepi8_epi32)(load_bytes(from)))}; }

// Of each byte, `bits` bits from `shift` on, as a number.
INLINE Vector load_field(const void* from, Index shift, int bits) {
  const Integers shifted = OP(srl_epi32)(OP(cvtepu8_epi32)(load_bytes(from)), _mm_cvtsi32_si128(int(shift)));
  return {OP(cvtepi32_ps)(BITS (and)(shifted, OP(set1_epi32)((1 << bits) - 1)))};
}

INLINE Vector splat_float16(const void* from) {
  short bits;
  memcpy(&bits, from, sizeof bits);
  return from_float16(HALF_OP(set1_epi16)(bits));
}

INLINE Halves load_into_high_bytes(const void* from) {
  return HALF_OP(slli_epi16)(HALF_OP(cvtepu8_epi16)(load_bytes(from)), 8);
}

INLINE Vector load_float8_e5m2(const void* from) { return from_float16(load_into_high_bytes(from)); }

// With its exponent widened by one bit, e4m3 is a float16 that is 256 times too small.
INLINE Vector load_float8_e4m3(const void* from) {
  const Halves extended = HALF_OP(srai_epi16)(load_into_high_bytes(from), 1), top = HALF_OP(set1_epi16)(0x3f80);
  const Halves is_nan = HALF_OP(cmpeq_epi16)(HALF_BITS (and)(extended, top), top);
  return from_float16(HALF_BITS(or)(HALF_BITS(andnot)(HALF_OP(set1_epi16)(0x4000), extended), is_nan)) * splat(256);
}

template <typename To, typename From>
INLINE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

#ifdef KILN_BF16

INLINE Halves to_bfloat16(Vector value) { return same_bits<Halves>(_mm512_cvtneps_pbh(value.lanes)); }

// Each lane holds two bfloat16 numbers.
INLINE Vector to_pairs(Vector first, Vector second) {
  const Integers steps = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  const Integers order =
      _mm512_add_epi32(_mm512_mullo_epi32(steps, _mm512_set1_epi32(0x10001)), _mm512_set1_epi32(16 << 16));
  return from_bits(
      _mm512_permutexvar_epi16(order, same_bits<Integers>(_mm512_cvtne2ps_pbh(second.lanes, first.lanes))));
}

INLINE Vector multiply_add_pairs(Vector a, Vector b, Vector c) {
  return {_mm512_dpbf16_ps(c.lanes, same_bits<__m512bh>(a.lanes), same_bits<__m512bh>(b.lanes))};
}

#else

INLINE Halves to_bfloat16(Vector value) {
  const Integers bits = bits_of(value), one = OP(set1_epi32)(1);
  const Integers tie_to_even = OP(add_epi32)(BITS (and)(OP(srli_epi32)(bits, 16), one), OP(set1_epi32)(0x7fff));
  const Integers rounded = OP(srli_epi32)(OP(add_epi32)(bits, tie_to_even), 16), nan = OP(set1_epi32)(0x7fc0);
#ifdef KILN_AVX512
  const __mmask16 is_nan = _mm512_cmp_ps_mask(value.lanes, value.lanes, _CMP_UNORD_Q);
  return _mm512_cvtepi32_epi16(_mm512_mask_mov_epi32(rounded, is_nan, nan));
#else
  const Integers is_nan = _mm256_castps_si256(_mm256_cmp_ps(value.lanes, value.lanes, _CMP_UNORD_Q));
  const Integers result = _mm256_blendv_epi8(rounded, nan, is_nan);
  return _mm_packus_epi32(_mm256_castsi256_si128(result), _mm256_extracti128_si256(result, 1));
#endif
}

#endif

INLINE Vector magnitude(Vector value) { return from_bits(BITS (and)(bits_of(value), OP(set1_epi32)(0x7fffffff))); }

// Has a bit for each lane in which `a` is below `b`, or either is NaN.
INLINE uint32_t lanes_below(Vector a, Vector b) {
#ifdef KILN_AVX512
  return _mm512_cmp_ps_mask(a.lanes, b.lanes, _CMP_NGE_UQ);
#else
  return uint32_t(_mm256_movemask_ps(_mm256_cmp_ps(a.lanes, b.lanes, _CMP_NGE_UQ)));
#endif
}

INLINE Index count_lanes(uint32_t lanes) { return _mm_popcnt_u32(lanes); }

// Compares bits, in which NaN is the largest.
INLINE Vector larger_magnitude(Vector a, Vector b) {
  return from_bits(OP(max_epi32)(bits_of(magnitude(a)), bits_of(magnitude(b))));
}

INLINE Vector add_integers(Vector a, Vector b) { return from_bits(OP(add_epi32)(bits_of(a), bits_of(b))); }
INLINE Vector subtract_integers(Vector a, Vector b) { return from_bits(OP(sub_epi32)(bits_of(a), bits_of(b))); }
INLINE Vector add_shorts(Vector a, Vector b) { return from_bits(OP(add_epi16)(bits_of(a), bits_of(b))); }
INLINE Vector subtract_shorts(Vector a, Vector b) { return from_bits(OP(sub_epi16)(bits_of(a), bits_of(b))); }
INLINE Vector from_integers(Vector value) { return {OP(cvtepi32_ps)(bits_of(value))}; }

INLINE Integers to_shorts(Vector a, Vector b) {
  return OP(packs_epi32)(OP(cvtps_epi32)(a.lanes), OP(cvtps_epi32)(b.lanes));
}

// `to_integers` rounds INTEGERS_PER_WORD vectors into one. It shuffles them, which a dot product of two cannot see.
#ifdef KILN_VNNI

constexpr int INTEGERS_PER_WORD = 4;
// The instruction takes its right side unsigned. Inverting these bits adds 128 to each byte.
constexpr uint32_t RIGHT_SHIFT = 0x80808080;

INLINE Vector to_integers(const Vector* values, uint32_t shift) {
  const Integers bytes = OP(packs_epi16)(to_shorts(values[0], values[1]), to_shorts(values[2], values[3]));
  return from_bits(BITS (xor)(bytes, bits_of(splat_bits(shift))));
}

INLINE Vector multiply_add_integers(Vector left, Vector right, Vector sums) {
#ifdef KILN_AVX512
  return from_bits(_mm512_dpbusd_epi32(bits_of(sums), bits_of(right), bits_of(left)));
#else
  return from_bits(_mm256_dpbusd_avx_epi32(bits_of(sums), bits_of(right), bits_of(left)));
#endif
}

#else

// In 16 bits, since the older instruction for bytes saturates.
constexpr int INTEGERS_PER_WORD = 2;
constexpr uint32_t RIGHT_SHIFT = 0;

INLINE Vector to_integers(const Vector* values, uint32_t) { return from_bits(to_shorts(values[0], values[1])); }

INLINE Vector multiply_add_integers(Vector left, Vector right, Vector sums) {
  return add_integers(sums, from_bits(OP(madd_epi16)(bits_of(left), bits_of(right))));
}

#endif

// Transposes a square of LANES by LANES.
NOINLINE void transpose(float* to, Index to_step, const float* from, Index from_step) {
  Floats a[LANES], b[LANES];
  UNROLL for (int i = 0; i < LANES; i += 2) {
    const Floats even = load(from + i * from_step).lanes, odd = load(from + (i + 1) * from_step).lanes;
    a[i] = OP(unpacklo_ps)(even, odd);
    a[i + 1] = OP(unpackhi_ps)(even, odd);
  }
  UNROLL for (int i = 0; i < LANES; i += 4) {
    b[i] = OP(shuffle_ps)(a[i], a[i + 2], 0x44);
    b[i + 1] = OP(shuffle_ps)(a[i], a[i + 2], 0xee);
    b[i + 2] = OP(shuffle_ps)(a[i + 1], a[i + 3], 0x44);
    b[i + 3] = OP(shuffle_ps)(a[i + 1], a[i + 3], 0xee);
  }
  UNROLL for (int i = 0; i < 4; i++) {
#ifdef KILN_AVX512
    const Floats top_even = _mm512_shuffle_f32x4(b[i], b[i + 4], 0x88);
    const Floats top_odd = _mm512_shuffle_f32x4(b[i], b[i + 4], 0xdd);
    const Floats bottom_even = _mm512_shuffle_f32x4(b[i + 8], b[i + 12], 0x88);
    const Floats bottom_odd = _mm512_shuffle_f32x4(b[i + 8], b[i + 12], 0xdd);
    store(to + i * to_step, {_mm512_shuffle_f32x4(top_even, bottom_even, 0x88)});
    store(to + (i + 4) * to_step, {_mm512_shuffle_f32x4(top_odd, bottom_odd, 0x88)});
    store(to + (i + 8) * to_step, {_mm512_shuffle_f32x4(top_even, bottom_even, 0xdd)});
    store(to + (i + 12) * to_step, {_mm512_shuffle_f32x4(top_odd, bottom_odd, 0xdd)});
#else
    store(to + i * to_step, {_mm256_permute2f128_ps(b[i], b[i + 4], 0x20)});
    store(to + (i + 4) * to_step, {_mm256_permute2f128_ps(b[i], b[i + 4], 0x31)});
#endif
  }
}
