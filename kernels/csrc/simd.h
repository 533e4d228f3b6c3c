// Float32 vectors of the width this variant is compiled for, and conversions to and from BF16 and FP8.
// Only this file, stream.h, pairs.h and nibbles.h know the instruction set; everything else is written with the compiler's vector types.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#if defined(KILN_AVX512) || defined(KILN_AVX2)
#include <immintrin.h>
#endif

namespace kiln {

using Index = std::int64_t;
enum class Bf16 : std::uint16_t {};
enum class Fp8 : std::uint8_t {};

#if defined(KILN_AVX512)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(KILN_AVX2)
constexpr int kLanes = 8, kAccumulators = 12;
#else
constexpr int kLanes = 4, kAccumulators = 12;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

inline Floats splat(float x) { return x - Floats{}; }
inline Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Magnitudes order as their bits do, with NaN above infinity, so this maximum keeps a NaN.
inline Floats larger_magnitude(Floats peak, Floats x) {
  Ints a = Ints(peak), b = Ints(magnitude(x));
  return Floats(a > b ? a : b);
}

inline Ints lane_numbers() {
  Ints lanes{};
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes;
}

// Folds halves together, so that the dependent chain is log2(kLanes) long.
template <class Combine>
inline float reduce(Floats x, Combine combine) {
  float lanes[kLanes];
  std::memcpy(lanes, &x, sizeof x);
#pragma GCC unroll 4
  for (int width = kLanes / 2; width > 0; width /= 2)
    for (int i = 0; i < width; ++i) lanes[i] = combine(lanes[i], lanes[i + width]);
  return lanes[0];
}
inline float sum_of(Floats x) { return reduce(x, [](float a, float b) { return a + b; }); }
inline float max_of(Floats x) { return reduce(x, [](float a, float b) { return a > b ? a : b; }); }

inline Floats load(const float* from) {
  Floats x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

inline Floats load(const Bf16* from) {
  Halves x;
  std::memcpy(&x, from, sizeof x);
#if defined(KILN_AVX512)
  return Floats(Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(x))) << 16);
#elif defined(KILN_AVX2)
  return Floats(Words(_mm256_cvtepu16_epi32(__m128i(x))) << 16);
#else
  return Floats(__builtin_convertvector(x, Words) << 16);
#endif
}

inline Floats round_to_bf16(Floats x) {
  Words bits = Words(x);
  Words rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000;
  return x == x ? Floats(rounded) : splat(std::numeric_limits<float>::quiet_NaN());
}

// The nearest E4M3 value within +-limit, ties to even. Adding 2^20 times the leading power of two leaves
// three mantissa bits; below 2^-6 the step stays 2^-9, which gives the subnormals.
inline Floats round_to_fp8(Floats x, float limit) {
  Floats size = magnitude(x);
  size = size > limit ? splat(limit) : size;
  Floats shift = Floats((Words(larger(size, splat(0x1p-6f))) & 0x7F800000) + (20 << 23));
  return Floats(Words((size + shift) - shift) | (Words(x) & 0x80000000));
}

inline void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }

// Every lane of `x` fits in 16 bits.
inline auto to_halves(Words x) {
#if defined(KILN_AVX2)
  return _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
#else
  return __builtin_convertvector(x, Halves);
#endif
}

inline void store(Bf16* to, Floats x) {
  const Words bits = Words(x), high = bits >> 16;
  const auto narrow = to_halves(x == x ? (bits + 0x7FFF + (high & 1)) >> 16 : Words{} + 0x7FC0);
  std::memcpy(to, &narrow, sizeof narrow);
}

// `x` comes from round_to_fp8.
inline void store(Fp8* to, Floats x) {
  Floats size = magnitude(x);
  Words subnormal = Words(size + 0x1p14f) & 7;
  Words code = size < 0x1p-6f ? subnormal : (Words(size) >> 20) - (120 << 3);
  code = size == size ? code : Words{} + 0x7F;
  code |= (Words(x) >> 24) & 0x80;
#if defined(KILN_AVX2)
  const __m128i halves = to_halves(code), narrow = _mm_packus_epi16(halves, halves);
#else
  const Bytes narrow = __builtin_convertvector(code, Bytes);
#endif
  std::memcpy(to, &narrow, kLanes);
}

// The first `count` values, for the end of a row. Missing lanes read as zero.
template <class T>
inline Floats load(const T* from, Index count) {
  if (count >= kLanes) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
inline void store(T* to, Floats x, Index count) {
  if (count >= kLanes) return store(to, x);
  T padded[kLanes];
  store(padded, x);
  std::memcpy(to, padded, count * sizeof(T));
}

// Calls body(k, count) along a row. Inlined twice, so that the whole vectors pay nothing for the short one at the end.
// Bodies should read local copies: a store may alias anything else, which is then loaded again for every vector.
template <class Body>
[[gnu::always_inline, gnu::flatten]] inline void for_each_vector(Index length, const Body& body) {
  Index k = 0;
  for (; k + kLanes <= length; k += kLanes) body(k, kLanes);
  if (k < length) body(k, length - k);
}

struct Pair {
  Floats low, high;
};

template <class T>
inline Pair load_pair(const T* from) {
  return {load(from), load(from + kLanes)};
}

// FP8 widens through float16, whose layout it shares after one shift and whose subnormals cost nothing.
// That leaves every value 2^8 too small; callers fold kWideningFactor into their scale. NaN reads as 480.
template <class T>
constexpr float kWideningFactor = sizeof(T) == 1 ? 256.0f : 1.0f;

#if defined(KILN_AVX512)
inline Pair load_pair(const Fp8* from) {
  __m512i wide = _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  __m512i halves = _mm512_and_si512(_mm512_slli_epi16(wide, 7), _mm512_set1_epi16(short(0xBFFF)));
  __m256i parts[2];
  std::memcpy(parts, &halves, sizeof halves);
  return {Floats(_mm512_maskz_cvtph_ps(0xFFFF, parts[0])), Floats(_mm512_maskz_cvtph_ps(0xFFFF, parts[1]))};
}
#elif defined(KILN_AVX2)
inline Pair load_pair(const Fp8* from) {
  __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  __m256i halves = _mm256_and_si256(_mm256_slli_epi16(wide, 7), _mm256_set1_epi16(short(0xBFFF)));
  return {Floats(_mm256_cvtph_ps(_mm256_castsi256_si128(halves))),
          Floats(_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)))};
}
#else
constexpr std::array<float, 256> kWidenedFp8 = [] {
  std::array<float, 256> table{};
  for (int code = 0; code < 128; ++code) {
    int exponent = code >> 3, mantissa = code & 7;
    table[code] = (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) * 0x1p-17f;
    table[code + 128] = -table[code];
  }
  return table;
}();

inline Pair load_pair(const Fp8* from) {
  auto at = [from](int i) { return kWidenedFp8[std::uint8_t(from[i])]; };
  return {Floats{at(0), at(1), at(2), at(3)}, Floats{at(4), at(5), at(6), at(7)}};
}
#endif

// The E2M1 values in the low and the high halves of kLanes bytes.
inline Pair load_nibbles(const Fp8* from) {
#if defined(KILN_AVX512)
  const Floats levels{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  const Words bytes = Words(_mm512_maskz_cvtepu8_epi32(0xFFFF, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  auto level = [levels](Words code) { return Floats(_mm512_maskz_permutexvar_ps(0xFFFF, __m512i(code), levels)); };
#elif defined(KILN_AVX2)
  // Shifting a code to the top puts its sign in place. The table undoes what its other three bits then flip.
  const Words levels = Words(Floats{0, 0.5, 1, 1.5, 2, 3, 4, 6}) ^ (Words{0, 1, 2, 3, 4, 5, 6, 7} << 28);
  const Words bytes = Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
  auto level = [levels](Words code) { return Floats(Words(_mm256_permutevar8x32_epi32(__m256i(levels), __m256i(code))) ^ (code << 28)); };
#else
  static constexpr float levels[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  const Words bytes{unsigned(from[0]), unsigned(from[1]), unsigned(from[2]), unsigned(from[3])};
  auto level = [](Words code) { return Floats{levels[code[0] & 15], levels[code[1] & 15], levels[code[2] & 15], levels[code[3] & 15]}; };
#endif
  return {level(bytes), level(bytes >> 4)};
}

constexpr float kLog2E = 1.44269504f;

// 2^x for x up to 127, to about 2e-7 relative; zero below -125, where float32 is about to turn subnormal.
inline Floats power_of_two(Floats x) {
  const Floats shifted = x + (0x1.8p23f + 127);  // the low bits now hold the exponent of the result
  const Floats r = x - (shifted - (0x1.8p23f + 127));
  Floats series = r * 1.54035304e-4f + 1.33335581e-3f;  // the terms are ln(2)^n / n!
  series = ((((series * r + 9.61812911e-3f) * r + 5.55041087e-2f) * r + 2.40226507e-1f) * r + 6.93147181e-1f) * r + 1.0f;
  return x < -125.0f ? Floats{} : series * Floats(Words(shifted) << 23);
}

// Capped at e^88.
inline Floats exponential(Floats x) { return power_of_two((x > 88.0f ? splat(88.0f) : x) * kLog2E); }

inline Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }
inline Floats hyperbolic_tangent(Floats x) { return 2.0f * sigmoid(2.0f * x) - 1.0f; }

}  // namespace kiln
