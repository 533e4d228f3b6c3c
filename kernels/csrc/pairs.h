// The products of tile.h and stream.h with AVX512-BF16, which multiplies two steps of depth in one instruction.
//
// FP8 values are BF16 values too, so nothing is rounded. The panels keep their layout: two rows are interleaved in
// registers. Each sum is one float32 chain in order of depth, so a token's result does not depend on its batch.
#pragma once

#include "stream.h"

namespace kiln {

#if defined(KILN_BF16_PAIRS)
constexpr bool kHasPairs = true;

// Two rows of a panel. Each 32-bit lane holds one column's two weights.
struct Paired {
  __m512i halves[2];
};

template <class T, std::size_t Count, class Entry>
constexpr std::array<T, Count> table_of(Entry entry) {
  std::array<T, Count> table{};
  for (std::size_t i = 0; i < Count; ++i) table[i] = T(entry(int(i)));
  return table;
}

// The BF16 bits of a positive FP8 code, made kWideningFactor too small as everywhere else.
constexpr int bf16_bits(int code) {
  if (code == 0) return 0;
  int exponent = std::max(code >> 3, 1), mantissa = code < 8 ? code : 8 + (code & 7);
  for (; mantissa < 8; mantissa *= 2) --exponent;
  return (exponent - 7 - 8 + 127) << 7 | (mantissa & 7) << 4;
}

inline Paired load_paired(const Paired* from) { return *from; }

inline Paired load_paired(const Bf16* from) {
  static constexpr auto order = table_of<std::uint16_t, 64>([](int i) { return i / 2 + i % 2 * 32; });
  const __m512i first = _mm512_loadu_si512(from), second = _mm512_loadu_si512(from + kPanel);
  return {{_mm512_permutex2var_epi16(first, _mm512_loadu_si512(&order[0]), second),
           _mm512_permutex2var_epi16(first, _mm512_loadu_si512(&order[32]), second)}};
}

// Each byte of the result is looked up. Unpacking takes 8 bytes from every 16, which the order makes up for.
inline Paired load_paired(const Fp8* from) {
  static constexpr auto order = table_of<std::uint8_t, 64>([](int i) { return i / 16 * 4 + i % 8 / 2 + i / 8 % 2 * 16 + i % 2 * 32; });
  static constexpr auto lows = table_of<std::uint8_t, 128>([](int code) { return bf16_bits(code) & 0xFF; });
  static constexpr auto highs = table_of<std::uint8_t, 128>([](int code) { return bf16_bits(code) >> 8; });
  const __m512i codes = _mm512_maskz_permutexvar_epi8(~0ull, _mm512_loadu_si512(&order[0]), _mm512_loadu_si512(from));
  auto look_up = [codes](const std::uint8_t* table) {
    return _mm512_permutex2var_epi8(_mm512_loadu_si512(table), codes, _mm512_loadu_si512(table + 64));
  };
  const __m512i low = look_up(lows.data()), high = look_up(highs.data()) | (codes & _mm512_set1_epi8(char(0x80)));
  return {{_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)}};
}

template <class T>
struct PairTile {
  const Bf16* left;  // [chunks, rows, kChunk]
  Index chunk_stride;
  const T* right;
  Index panel_stride, depth;  // which is even
  Index ahead, depth_left;    // how many values ahead to fetch; see Stream for the other
  float* sums;                // [panels, rows, kPanel]
  bool resume;
};

// With Keep, the interleaved chunk is also written to `kept` for the tiles below this one.
template <int Rows, int Panels, bool Keep, class T>
[[gnu::flatten]] void multiply_pair_tile(const PairTile<T>& given, Paired* kept) {
  constexpr bool is_kept = std::is_same_v<T, Paired>;
  const PairTile<T> tile = given;
  Floats sums[Panels * Rows * 2];
#pragma GCC unroll 24
  for (int i = 0; i < Panels * Rows * 2; ++i) sums[i] = tile.resume ? load(tile.sums + i * kLanes) : Floats{};
  const T* right = tile.right;
  const Index turn = tile.depth_left - tile.ahead / kPanel;
  for (Index base = 0; base < tile.depth; base += kChunk) {
    const Bf16* left = tile.left + base / kChunk * tile.chunk_stride;
    for (Index k = 0, count = std::min(kChunk, tile.depth - base); k < count; k += 2, right += is_kept ? 1 : 2 * kPanel) {
      const Index ahead = tile.ahead + (base + k < turn ? 0 : (Panels - 1) * tile.panel_stride);
#pragma GCC unroll 3
      for (int p = 0; p < Panels; ++p) {
        const T* rows = right + p * tile.panel_stride;
        if constexpr (!is_kept)
          for (std::size_t line = 0; line < sizeof(T); ++line) __builtin_prefetch(rows + ahead + line * kPanel, 0, Keep ? 2 : 3);
        const Paired weights = load_paired(rows);
        if constexpr (Keep) kept[k / 2] = weights;
#pragma GCC unroll 12
        for (int r = 0; r < Rows; ++r) {
          std::int32_t two;
          std::memcpy(&two, left + r * kChunk + k, sizeof two);
          const __m512bh inputs = __m512bh(_mm512_set1_epi32(two));
          Floats* own = sums + 2 * (p * Rows + r);
          own[0] = _mm512_dpbf16_ps(own[0], __m512bh(weights.halves[0]), inputs);
          own[1] = _mm512_dpbf16_ps(own[1], __m512bh(weights.halves[1]), inputs);
        }
      }
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < Panels * Rows * 2; ++i) store(tile.sums + i * kLanes, sums[i]);
}

template <bool Keep, class T, int... Rows>
void multiply_pair_rows(Index rows, const PairTile<T>& tile, Paired* kept, std::integer_sequence<int, Rows...>) {
  static constexpr void (*by_height[])(const PairTile<T>&, Paired*) = {multiply_pair_tile<Rows + 1, 1, Keep, T>...};
  by_height[rows - 1](tile, kept);
}

// As multiply_panel: any number of rows by one chunk of one panel.
template <class T>
void multiply_pair_panel(Index rows, const PairTile<T>& tile) {
  constexpr auto heights = std::make_integer_sequence<int, kTileRows>();
  Paired kept[kChunk / 2];
  const Index tiles = ceil_div(rows, kTileRows);
  multiply_pair_rows<true>(rows / tiles, tile, kept, heights);
  for (Index i = 1; i < tiles; ++i) {
    const Index row = rows * i / tiles;
    const PairTile<Paired> below{tile.left + row * kChunk, 0, kept, 0, tile.depth, 0, 0, tile.sums + row * kPanel, tile.resume};
    multiply_pair_rows<false>(rows * (i + 1) / tiles - row, below, nullptr, heights);
  }
}

// As multiply_stream: a few rows by a few whole panels.
template <int Rows = kStreamRows, int Panels = stream_panels(Rows), class T>
void multiply_pair_stream(Index rows, Index panels, const PairTile<T>& tile) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_pair_stream<Rows - 1>(rows, panels, tile);
  if constexpr (Panels > 1)
    if (panels < Panels) return multiply_pair_stream<Rows, Panels - 1>(rows, panels, tile);
  multiply_pair_tile<Rows, Panels, false>(tile, nullptr);
}
#else
constexpr bool kHasPairs = false;
#endif

}  // namespace kiln
