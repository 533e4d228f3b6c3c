// The register tile under every matrix product: sums[rows, 32] (+)= left[rows, depth] x right[depth, 32].
//
// `left` is float32 with rows kChunk apart; `right` is FP8, BF16 or float32 and is widened in registers.
// Each sum is one float32 chain in order of depth, whatever the number of rows, so a token's result does not depend
// on its batch. The error grows as that of any running sum: about sqrt(depth) * 2^-24 of the terms' size.
#pragma once

#include <utility>

#include "simd.h"

namespace kiln {

constexpr Index kPanel = 32;   // columns in a panel of `right`
constexpr Index kChunk = 128;  // most depth per call: a widened chunk of a panel is 16 KiB, and stays in L1
constexpr int kStrip = 2 * kLanes;
constexpr int kTileRows = kAccumulators / 2;

template <class T>
struct Tile {
  const float* left;
  const T* right;
  Index right_stride, depth;
  float* sums;
  Index sums_stride;
  bool resume;    // add to `sums` instead of replacing them
  const T* next;  // depth * kPanel values to fetch meanwhile
};

// With Keep, the widened panel is also written to `kept` for the tiles below this one.
template <int Rows, bool Keep, class T>
void multiply_tile(const Tile<T>& tile, float* kept) {
  // Few rows leave registers for the whole width, and need its independent sums to hide the FMA latency.
  constexpr int strips = Rows * kPanel / kLanes <= 8 ? kPanel / kStrip : 1;
  const Index depth = tile.depth, right_stride = sizeof(T) == 4 ? kPanel : tile.right_stride;
  for (int column = 0; column < kPanel; column += strips * kStrip) {
    Floats sums[Rows][2 * strips];
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 8
      for (int v = 0; v < 2 * strips; ++v)
        sums[r][v] = tile.resume ? load(tile.sums + r * tile.sums_stride + column + v * kLanes) : Floats{};
    const float* left = tile.left;
    const T *right = tile.right + column, *next = tile.next;
#pragma GCC unroll 4
    for (Index k = 0; k < depth; ++k, right += right_stride) {
      if constexpr (sizeof(T) < 4) __builtin_prefetch(next + k * kPanel, 0, 2);
#pragma GCC unroll 4
      for (int s = 0; s < strips; ++s) {
        Pair wide = load_pair(right + s * kStrip);
        if constexpr (Keep) {
          store(kept + k * kPanel + column + s * kStrip, wide.low);
          store(kept + k * kPanel + column + s * kStrip + kLanes, wide.high);
        }
#pragma GCC unroll 12
        for (int r = 0; r < Rows; ++r) {
          Floats value = splat(left[r * kChunk + k]);
          sums[r][2 * s] += value * wide.low;
          sums[r][2 * s + 1] += value * wide.high;
        }
      }
    }
    float* const out = tile.sums + column;
    const Index out_stride = tile.sums_stride;
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 8
      for (int v = 0; v < 2 * strips; ++v) store(out + r * out_stride + v * kLanes, sums[r][v]);
  }
}

template <bool Keep, class T, int... Rows>
void multiply_rows(Index rows, const Tile<T>& tile, float* kept, std::integer_sequence<int, Rows...>) {
  static constexpr void (*by_height[])(const Tile<T>&, float*) = {multiply_tile<Rows + 1, Keep, T>...};
  by_height[rows - 1](tile, kept);
}

// Any number of rows, in tiles of even height. Only the first pays for widening.
template <class T>
void multiply_panel(Index rows, const Tile<T>& tile) {
  constexpr auto heights = std::make_integer_sequence<int, kTileRows>();
  if (rows <= kTileRows) return multiply_rows<false>(rows, tile, nullptr, heights);
  alignas(64) float kept[kChunk * kPanel];
  int tiles = int(ceil_div(rows, kTileRows)), height = int(rows) / tiles, taller = int(rows) % tiles;
  multiply_rows<true>(height, tile, kept, heights);
  for (int i = 1, row = height; i < tiles; ++i) {
    int count = height + (i <= taller);
    Tile<float> below{tile.left + row * kChunk, kept, kPanel, tile.depth, tile.sums + row * tile.sums_stride,
                      tile.sums_stride, tile.resume, nullptr};
    multiply_rows<false>(count, below, nullptr, heights);
    row += count;
  }
}

}  // namespace kiln
