// Products with 4-bit weights, which are widened in registers. The layout is in kernels/int4.py.
//
// A group's sum is one float32 chain in order of depth, and is scaled as it joins the total. So a token's result does
// not depend on its batch.
#pragma once

#include "pairs.h"

namespace kiln {

constexpr Index kWordWeights = 8;

struct NibbleTile {
  const float* left;  // [chunks, rows, kChunk], or as many BF16 values
  Index chunk_stride;
  const std::uint32_t* words;  // [panels, depth / 8, kPanel]
  const Bf16* scales;          // [panels, depth / group, kPanel]
  Index depth, group;
  float* sums;  // [panels, rows, kPanel]
};

// One step of depth at a time, in float32.
struct Singly {
  using Left = float;
  static constexpr int kSteps = 8;

  static Floats widen(Words words, int step) {
    const int shift = step / 2 * 4 + step % 2 * 16;
#if defined(KILN_AVX512)
    const Floats levels{0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    return Floats(_mm512_maskz_permutexvar_ps(0xFFFF, __m512i(words >> shift), levels));
#else
    return __builtin_convertvector(Ints(words << (28 - shift)) >> 28, Floats);
#endif
  }

  static Floats add(Floats sum, Floats wide, const float* left, int step) { return sum + splat(left[step]) * wide; }
};

#if defined(KILN_BF16_PAIRS)
// Two at a time. The lookup reads five bits, so the levels stand there twice.
struct InPairs {
  using Left = Bf16;
  static constexpr int kSteps = 4;

  static __m512i widen(Words words, int step) {
    static constexpr auto levels = table_of<std::uint16_t, 32>([](int code) {
      constexpr int sizes[] = {0, 0x3F80, 0x4000, 0x4040, 0x4080, 0x40A0, 0x40C0, 0x40E0, 0x4100};
      return code & 8 ? sizes[16 - code % 16] | 0x8000 : sizes[code % 16];
    });
    return _mm512_permutexvar_epi16(__m512i(words >> 4 * step), _mm512_loadu_si512(levels.data()));
  }

  static Floats add(Floats sum, __m512i wide, const Bf16* left, int step) {
    std::int32_t two;
    std::memcpy(&two, left + 2 * step, sizeof two);
    return _mm512_dpbf16_ps(sum, __m512bh(wide), __m512bh(_mm512_set1_epi32(two)));
  }
};
#endif

constexpr int kNibbleRows = std::max(1, (kAccumulators - 4) / kPanelVectors);  // widening takes registers too

template <class Widening, int Rows, int Panels>
[[gnu::flatten]] void multiply_nibble_tile(const NibbleTile tile, const Index panel_sums) {
  const Index panel_words = tile.depth / kWordWeights * kPanel, panel_scales = tile.depth / tile.group * kPanel;
  constexpr Index near = kFetchAhead / sizeof(std::uint32_t);
  const auto* inputs = reinterpret_cast<const typename Widening::Left*>(tile.left);
  const Bf16* scales = tile.scales;
  for (Index at = 0; at < near; at += kPanel / 2)  // nothing has fetched ahead for a thread's first tile
    for (int p = 0; p < Panels; ++p) __builtin_prefetch(tile.words + p * panel_words + at);
  for (std::size_t k = 0, at = 0; Index(k) < tile.depth; scales += kPanel) {
    Floats sums[Panels][Rows][kPanelVectors] = {};
    for (int p = 0; p < Panels; ++p) __builtin_prefetch(scales + (Panels + p) * panel_scales);
    for (const std::size_t end = k + tile.group; k < end; k += kWordWeights, at += kPanel) {
      const auto* left = inputs + k / kChunk * tile.chunk_stride + k % kChunk;
      const Index ahead = near + (Index(at) + near < panel_words ? 0 : (Panels - 1) * panel_words);
#pragma GCC unroll 3
      for (int p = 0; p < Panels; ++p) {
        const std::uint32_t* row = tile.words + p * panel_words + at;
        __builtin_prefetch(row + ahead), __builtin_prefetch(row + ahead + kPanel / 2);
#pragma GCC unroll 8
        for (int v = 0; v < kPanelVectors; ++v) {
          Words words;
          std::memcpy(&words, row + v * kLanes, sizeof words);
#pragma GCC unroll 8
          for (int step = 0; step < Widening::kSteps; ++step) {
            const auto wide = Widening::widen(words, step);
#pragma GCC unroll 10
            for (int r = 0; r < Rows; ++r) sums[p][r][v] = Widening::add(sums[p][r][v], wide, left + r * kChunk, step);
          }
        }
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < Panels * Rows * kPanelVectors; ++i) {
      const int p = i / (Rows * kPanelVectors), r = i / kPanelVectors % Rows, v = i % kPanelVectors;
      float* total = tile.sums + p * panel_sums + r * kPanel + v * kLanes;
      store(total, sums[p][r][v] * load(scales + p * panel_scales + v * kLanes) + load(total));
    }
  }
}

// Finds the instance for `rows` and `panels` by counting down from the largest.
template <class Widening, int Rows = kNibbleRows, int Panels = Rows <= kStreamRows ? stream_panels(Rows) : 1>
void multiply_nibble_rows(Index rows, Index panels, const NibbleTile& tile, Index panel_sums) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_nibble_rows<Widening, Rows - 1>(rows, panels, tile, panel_sums);
  if constexpr (Panels > 1)
    if (panels < Panels) return multiply_nibble_rows<Widening, Rows, Panels - 1>(rows, panels, tile, panel_sums);
  multiply_nibble_tile<Widening, Rows, Panels>(tile, panel_sums);
}

// Any number of rows and panels. A few rows read their panels side by side, as in stream.h.
template <class Widening>
void multiply_nibbles(Index rows, Index panels, const NibbleTile& whole) {
  const Index tiles = ceil_div(rows, kNibbleRows), abreast = rows <= std::min(kStreamRows, kNibbleRows) ? panels : 1;
  std::fill_n(whole.sums, panels * rows * kPanel, 0.0f);
  for (Index i = 0; i < tiles; ++i)
    for (Index p = 0, row = rows * i / tiles; p < panels; p += abreast) {
      NibbleTile tile = whole;
      tile.left += row * kChunk * Index(sizeof(typename Widening::Left)) / Index(sizeof(float));
      tile.words += p * (whole.depth / kWordWeights) * kPanel;
      tile.scales += p * (whole.depth / whole.group) * kPanel;
      tile.sums += (p * rows + row) * kPanel;
      multiply_nibble_rows<Widening>(rows * (i + 1) / tiles - row, abreast, tile, rows * kPanel);
    }
}

}  // namespace kiln
