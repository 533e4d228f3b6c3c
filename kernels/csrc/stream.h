// The product of a few rows with a few whole panels: sums[panels, rows, 32] = left[rows, depth] x right.
//
// With so few rows each weight is used once or twice, so the cost is in fetching and widening it. Several panels are
// read side by side, because one stream does not fill a core's memory bandwidth. The sums are the same chains as in
// tile.h, bit for bit.
#pragma once

#include "simd.h"
#include "tile.h"

namespace kiln {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kStreamRows = std::min(3, kAccumulators / kPanelVectors);
constexpr Index kFetchAhead = 2048;  // bytes, in each stream. Three must cover a core's bandwidth times the latency
constexpr Index stream_panels(Index rows) { return std::min<Index>(3, kAccumulators / (rows * kPanelVectors)); }

template <class T>
struct Stream {
  const float* left;  // [chunks, rows, kChunk]
  Index chunk_stride;
  const T* right;
  Index panel_stride, depth;
  Index depth_left;  // in each panel, from `right` on; fetching ahead then goes on with the next few panels
  float* sums;
};

// Widens as the tile does.
struct InOrder {
  static constexpr float kLeftFactor = 1;

  template <bool First, class T>
  static void widen(const T* row, Floats* wide) {
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVectors; v += 2) {
      const Pair pair = load_pair(row + v * kLanes);
      wide[v] = pair.low, wide[v + 1] = pair.high;
    }
  }

  static void write(float* to, const Floats* sums) {
#pragma GCC unroll 8
    for (int v = 0; v < kPanelVectors; ++v) store(to + v * kLanes, sums[v]);
  }
};

#if defined(KILN_AVX2)
// A shift and a mask put the top byte of each word into a float32's sign, low exponent and high mantissa bits: two
// simple instructions per vector in place of three slower ones. The value comes out 2^120 too small, so `left` is
// made larger, which only FP8-rounded inputs have the range for.
struct ByShifting {
  static constexpr float kLeftFactor = 0x1p120f / kWideningFactor<Fp8>;

  template <bool First>
  static void widen(const Fp8* row, Floats* wide) {
#pragma GCC unroll 4
    for (int back = 0; back < 4; ++back) {
      Words words;  // an earlier address brings another byte to the top, except where nothing lies before the row
      std::memcpy(&words, First ? row : row - back, sizeof words);
      wide[back] = Floats(Words(Ints(First ? words << 8 * back : words) >> 4) & 0x87F00000);
    }
  }

  // Lane i of vector v holds column 4 * i + 3 - v, so this is a transposition.
  static void write(float* to, const Floats* sums) {
    const __m256 a = _mm256_unpacklo_ps(sums[3], sums[2]), b = _mm256_unpacklo_ps(sums[1], sums[0]);
    const __m256 c = _mm256_unpackhi_ps(sums[3], sums[2]), d = _mm256_unpackhi_ps(sums[1], sums[0]);
    const __m256 lanes04 = _mm256_shuffle_ps(a, b, 0x44), lanes15 = _mm256_shuffle_ps(a, b, 0xEE);
    const __m256 lanes26 = _mm256_shuffle_ps(c, d, 0x44), lanes37 = _mm256_shuffle_ps(c, d, 0xEE);
    store(to, _mm256_permute2f128_ps(lanes04, lanes15, 0x20));
    store(to + 8, _mm256_permute2f128_ps(lanes26, lanes37, 0x20));
    store(to + 16, _mm256_permute2f128_ps(lanes04, lanes15, 0x31));
    store(to + 24, _mm256_permute2f128_ps(lanes26, lanes37, 0x31));
  }

  // FP8's subnormals become float32's. Zen multiplies those at full speed; others take a hundred cycles.
  static bool usable() {
    constexpr unsigned kSubnormalsAreZero = 0x40;
    return __builtin_cpu_is("amd") && !__builtin_cpu_is("amdfam15h") && !(_mm_getcsr() & kSubnormalsAreZero);
  }
};
#endif

template <class Widening, int Rows, int Panels, class T>
[[gnu::flatten]] void stream_fixed(const Stream<T> stream) {
  Floats sums[Panels][Rows][kPanelVectors] = {};
  float left[Rows][kChunk];
  const T* right = stream.right;

  auto step = [&](auto first, Index k, Index ahead) {
#pragma GCC unroll 3
    for (int p = 0; p < Panels; ++p) {
      const T* row = right + p * stream.panel_stride;
      __builtin_prefetch(row + ahead);
      Floats wide[kPanelVectors];
      Widening::template widen<first>(row, wide);
#pragma GCC unroll 8
      for (int v = 0; v < kPanelVectors; ++v)
#pragma GCC unroll 3
        for (int r = 0; r < Rows; ++r) sums[p][r][v] += splat(left[r][k]) * wide[v];
    }
    right += kPanel;
  };

  constexpr Index near = kFetchAhead / sizeof(T);
  const Index far = near + (Panels - 1) * stream.panel_stride;
  for (Index base = 0; base < stream.depth; base += kChunk) {
    const Index count = std::min(kChunk, stream.depth - base), turn = stream.depth_left - base - near / kPanel;
    const float* chunk = stream.left + base / kChunk * stream.chunk_stride;
    for (int r = 0; r < Rows; ++r)
      for (Index k = 0; k < count; k += kLanes) store(left[r] + k, load(chunk + r * kChunk + k) * Widening::kLeftFactor);
    Index k = 0;
    if (base == 0) step(std::true_type(), k++, near);
    for (; k < std::min(count, turn); ++k) step(std::false_type(), k, near);
    for (; k < count; ++k) step(std::false_type(), k, far);
  }

#pragma GCC unroll 9
  for (int i = 0; i < Panels * Rows; ++i) Widening::write(stream.sums + i * kPanel, sums[i / Rows][i % Rows]);
}

// Finds the instance for `rows` and `panels` by counting down from the largest.
template <class Widening, int Rows = kStreamRows, int Panels = stream_panels(Rows), class T>
void stream_with(Index rows, Index panels, const Stream<T>& stream) {
  if constexpr (Rows > 1)
    if (rows < Rows) return stream_with<Widening, Rows - 1>(rows, panels, stream);
  if constexpr (Panels > 1)
    if (panels < Panels) return stream_with<Widening, Rows, Panels - 1>(rows, panels, stream);
  stream_fixed<Widening, Rows, Panels>(stream);
}

// `rows` is at most kStreamRows, and `panels` at most stream_panels(rows).
template <class T>
void multiply_stream(Index rows, Index panels, const Stream<T>& stream, [[maybe_unused]] bool left_is_fp8) {
#if defined(KILN_AVX2)
  if constexpr (sizeof(T) == 1)
    if (left_is_fp8 && ByShifting::usable()) return stream_with<ByShifting>(rows, panels, stream);
#endif
  stream_with<InOrder>(rows, panels, stream);
}

}  // namespace kiln
