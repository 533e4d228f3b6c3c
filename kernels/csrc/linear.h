// Products of activations with packed FP8, BF16 or 4-bit weights. The contract is in kernels/linear.py.
#pragma once

#include "arguments.h"
#include "nibbles.h"
#include "pairs.h"
#include "stream.h"
#include "threads.h"
#include "tile.h"

namespace kiln {

// A stack of packed matrices (one, or one per expert) and how their inputs are rounded.
struct Weights {
  Array values;        // [matrices, panels, depth, kPanel]; for 4 bits, words of 8 along the depth
  Array scales;        // [matrices, 1 or one per chunk of depth, panels * kPanel]; for 4 bits, as in nibbles.h
  Array input_scales;  // [matrices]; absent when each token finds its own
  Index columns;
  float limit;  // 0: inputs are not rounded

  Index matrices() const { return values.shape[0]; }
  Index panels() const { return values.shape[1]; }
  bool is_int4() const { return values.type == kInt32; }
  Index depth() const { return values.shape[2] * (is_int4() ? kWordWeights : 1); }
  bool takes_pairs(Type inputs) const { return kHasPairs && depth() % 2 == 0 && (limit || inputs == kBf16); }

  explicit Weights(Arguments& arguments)
      : values(arguments.array("weight", kFp8 | kBf16 | kInt32, 4, kDense)),
        scales(is_int4() ? arguments.array("weight scale", kBf16, 4, kDense)
                         : arguments.array("weight scale", kFloat32, 3, kDense | kOptional)),
        input_scales(arguments.array("input scale", kFloat32, 1, kOptional)),
        columns(arguments.count("columns")),
        limit(arguments.limit(true)) {
    require(columns > 0 && depth() > 0, "weight must not be empty");
    values.expect({matrices(), ceil_div(columns, kPanel), values.shape[2], kPanel});
    if (is_int4()) {
      require(scales.shape[2] > 0 && values.shape[2] % scales.shape[2] == 0, "a group must be whole words of a row");
      scales.expect({matrices(), panels(), scales.shape[2], kPanel});
    } else {
      scales.expect({matrices(), scales.shape[1] == 1 ? 1 : ceil_div(depth(), kChunk), panels() * kPanel});
    }
    input_scales.expect({matrices()});
  }
};

// Rows in the order the tile reads them, [chunks, rows, kChunk], and each row's scale. Float32, or BF16 for pairs.h.
struct Activations {
  float *values, *scales;
  Index rows;
  bool in_pairs;

  Activations(Index rows, Index depth, bool in_pairs = false) : rows(rows), in_pairs(in_pairs) {
    static thread_local Scratch<float> scratch;
    values = scratch.reserve(rows * (round_up(depth, kChunk) + 1));
    scales = values + rows * round_up(depth, kChunk);
  }

  float* at(std::size_t row, std::size_t k) const { return values + (k / kChunk * rows + row) * kChunk + k % kChunk; }

  Bf16* pairs_at(std::size_t row, std::size_t k) const { return reinterpret_cast<Bf16*>(values) + (at(row, k) - values); }

  // `read(k, count)` gives a vector of the row from k on, zero past `count`.
  template <class Read>
  void fill(Index row, const Weights& weights, Index matrix, const Read read) const {
    fill(row, weights.depth(), weights.limit, weights.input_scales ? weights.input_scales.at<float>(matrix) : nullptr, read);
  }

  template <class Read>
  [[gnu::flatten]] void fill(Index row, const Index depth, const float limit, const float* static_scale, const Read read) const {
    const Activations self = *this;
    if (kHasPairs && in_pairs) {
      Floats peak{};
      if (limit && !static_scale) for_each_vector(depth, [&](Index k, Index count) { peak = larger(peak, magnitude(read(k, count))); });
      const float inverse = 1 / (scales[row] = !limit ? 1 : static_scale ? *static_scale : (max_of(peak) + 1e-8f) / limit);
      for_each_vector(depth, [&](Index k, Index count) {
        const Floats x = limit ? round_to_fp8(read(k, count) * inverse, limit) : read(k, count);
        const auto upper = to_halves(Words(x) >> 16);  // the rest are zeros
        std::memcpy(self.pairs_at(row, k), &upper, sizeof upper);
      });
      return;
    }
    if (static_scale && limit) {
      const float inverse = 1 / (scales[row] = *static_scale);
      for_each_vector(depth, [&](Index k, Index count) { store(self.at(row, k), round_to_fp8(read(k, count) * inverse, limit)); });
      return;
    }
    Floats peak{};
    for_each_vector(depth, [&](Index k, Index count) {
      const Floats x = read(k, count);
      peak = larger(peak, magnitude(x));
      store(self.at(row, k), x);
    });
    const float inverse = 1 / (scales[row] = limit ? (max_of(peak) + 1e-8f) / limit : 1);
    for (Index k = 0; limit && k < depth; k += kLanes) store(self.at(row, k), round_to_fp8(load(self.at(row, k)) * inverse, limit));
  }
};

// The rows that one matrix multiplies.
struct Span {
  Index matrix, first_row, rows;
};

// One thread's share: a span of rows by a few panels.
struct Block : Span {
  Index first_panel, panels;
};

// Scales a block's sums, [panels, rows, kPanel], and writes them out. `scales` is per column, or null.
[[gnu::flatten]] inline void finish_block(const Block block, const float* sums, const float* row_scales, float factor,
                                          const float* scales, const float* bias, const Array out) {
  const Index first = block.first_panel * kPanel, width = std::min(out.shape[1] - first, block.panels * kPanel);
  for (Index r = 0; r < block.rows; ++r) {
    const float row_scale = row_scales[block.first_row + r] * factor;
    for_each_vector(width, [&](std::size_t n, Index count) {
      Floats y = load(sums + (n / kPanel * block.rows + r) * kPanel + n % kPanel) * row_scale;
      if (scales) y *= load(scales + first + n);
      if (bias) y += load(bias + first + n, count);
      out.put(block.first_row + r, first + n, first + n + count, y);
    });
  }
}

template <class T>
void multiply_block(const Block& block, const Activations& x, const Weights& weights, const Array& bias,
                    const Array& out) {
  static thread_local Scratch<float> scratch;
  const Index depth = weights.depth(), area = block.rows * kPanel;
  const bool scale_per_chunk = weights.scales.shape[1] > 1, streamed = block.rows <= kStreamRows;
  float* const sums = scratch.reserve(2 * block.panels * area);
  float* const products = scale_per_chunk ? sums + block.panels * area : sums;

  const Index step = streamed && !scale_per_chunk ? depth : kChunk;
  for (Index k = 0; k < depth; k += step) {
    const Index count = std::min(step, depth - k), panel_stride = depth * kPanel;
    const float* left = x.at(block.first_row, k);
    const T* right = weights.values.at<T>(block.matrix, block.first_panel) + k * kPanel;
#if defined(KILN_BF16_PAIRS)
    if (x.in_pairs) {
      PairTile<T> tile{x.pairs_at(block.first_row, k), x.rows * kChunk, right, panel_stride, count,
                       streamed ? kFetchAhead / Index(sizeof(T)) : kChunk * kPanel, depth - k, products, k > 0 && !scale_per_chunk};
      if (streamed) multiply_pair_stream(block.rows, block.panels, tile);
      for (Index p = 0; !streamed && p < block.panels; ++p, tile.right += panel_stride, tile.sums += area)
        multiply_pair_panel(block.rows, tile);
    } else
#endif
    if (streamed) {
      const Stream<T> stream{left, x.rows * kChunk, right, panel_stride, count, depth - k, products};
      multiply_stream(block.rows, block.panels, stream, weights.limit != 0);
    } else {
      for (Index p = 0; p < block.panels; ++p, right += panel_stride)
        multiply_panel(block.rows, Tile<T>{left, right, kPanel, count, products + p * area, kPanel,
                                           k > 0 && !scale_per_chunk, right + kChunk * kPanel});
    }
    for (Index p = 0; scale_per_chunk && p < block.panels; ++p) {
      const float* scales = weights.scales.at<float>(block.matrix, k / kChunk) + (block.first_panel + p) * kPanel;
      for (std::size_t i = p * area, end = i + area; i < end; i += kLanes)
        store(sums + i, load(products + i) * load(scales + i % kPanel) + (k ? load(sums + i) : Floats{}));
    }
  }
  const float* scales = weights.scales && !scale_per_chunk ? weights.scales.at<float>(block.matrix) : nullptr;
  finish_block(block, sums, x.scales, kWideningFactor<T>, scales, bias ? bias.at<float>() : nullptr, out);
}

inline void multiply_int4_block(const Block& block, const Activations& x, const Weights& weights, const Array& bias,
                                const Array& out) {
  static thread_local Scratch<float> scratch;
  NibbleTile tile{x.at(block.first_row, 0), x.rows * kChunk, weights.values.at<std::uint32_t>(block.matrix, block.first_panel),
                  weights.scales.at<Bf16>(block.matrix, block.first_panel), weights.depth(),
                  weights.depth() / weights.scales.shape[2], scratch.reserve(block.panels * block.rows * kPanel)};
#if defined(KILN_BF16_PAIRS)
  if (x.in_pairs) {
    tile.left = reinterpret_cast<const float*>(x.pairs_at(block.first_row, 0));
    multiply_nibbles<InPairs>(block.rows, block.panels, tile);
  } else
#endif
    multiply_nibbles<Singly>(block.rows, block.panels, tile);
  finish_block(block, tile.sums, x.scales, 1, nullptr, bias ? bias.at<float>() : nullptr, out);
}

// A dozen rows wait on memory, so they read one panel straight through. Many rows reuse each chunk across panels.
inline Index panels_per_block(Index rows, Index panels) {
  if (rows <= kStreamRows) return stream_panels(rows);
  return rows <= 32 ? 1 : std::clamp<Index>(panels / (4 * Pool::threads), 1, 4);
}

inline void multiply(const std::vector<Span>& spans, const Activations& x, const Weights& weights, const Array& bias,
                     const Array& out) {
  constexpr Index kBlockRows = 264;  // a chunk of these rows is 132 KiB, and stays in L2
  const Index panels = weights.panels();
  std::vector<Block> blocks;
  blocks.reserve(panels);
  for (const Span& span : spans) {
    const Index parts = ceil_div(span.rows, kBlockRows);
    for (Index part = 0; part < parts; ++part) {
      const Index first = span.rows * part / parts, rows = span.rows * (part + 1) / parts - first;
      const Index pieces = std::min(panels, round_up(ceil_div(panels, panels_per_block(rows, panels)), Pool::threads));
      for (Index piece = 0, panel = 0; piece < pieces; ++piece) {
        const Index end = panels * (piece + 1) / pieces;
        blocks.push_back({{span.matrix, span.first_row + first, rows}, panel, end - panel});
        panel = end;
      }
    }
  }
  auto* kernel = weights.is_int4() ? multiply_int4_block : weights.values.type == kFp8 ? multiply_block<Fp8> : multiply_block<Bf16>;
  parallel_for(blocks.size(), [&](Index task) { kernel(blocks[task], x, weights, bias, out); });
}

// When Stacked, each matrix takes an equal run of the rows.
template <bool Stacked>
Work bind_linear(Arguments& arguments) {
  Array out = arguments.array("out", kReal, 2, kWrite), x = arguments.array("x", kReal, 2);
  Weights weights(arguments);
  Array bias = arguments.array("bias", kFloat32, 1, kOptional);
  const Index rows = x.shape[0], depth = weights.depth();
  require(Stacked || weights.matrices() == 1, "weight must be one matrix");
  require(weights.matrices() > 0 && rows % weights.matrices() == 0, "the matrices must share the rows equally");
  const Index each = rows / weights.matrices();
  std::vector<Span> spans;
  for (Index matrix = 0; matrix < weights.matrices(); ++matrix) spans.push_back({matrix, matrix * each, each});
  x.expect({rows, depth});
  out.expect({rows, weights.columns});
  bias.expect({weights.columns});
  return [=] {
    Activations inputs(rows, depth, weights.takes_pairs(x.type));
    for_each_row(rows, depth, [&](Index row) {
      inputs.fill(row, weights, Stacked ? row / each : 0, [x, row](Index k, Index count) { return x.get(row, k, k + count); });
    });
    multiply(spans, inputs, weights, bias, out);
  };
}

// Rows of a packed BF16 matrix, so that a tied embedding needs no copy of its own.
inline Work bind_gather_rows(Arguments& arguments) {
  Array out = arguments.array("out", kBf16, 2, kWrite), ids = arguments.array("ids", kInt32 | kInt64, 1);
  Array panels = arguments.array("weight", kBf16, 3, kDense);
  const Index known = arguments.count("rows"), tokens = ids.shape[0], depth = panels.shape[1];
  panels.expect({ceil_div(known, kPanel), depth, kPanel});
  out.expect({tokens, depth});
  return [=] {
    auto id = [&](Index t) { return ids.type == kInt32 ? Index(*ids.at<int>(t)) : *ids.at<Index>(t); };
    for (Index t = 0; t < tokens; ++t) require(id(t) >= 0 && id(t) < known, "a token id is outside the embedding");
    for_each_row(tokens, 8 * depth, [&](Index t) {
      const Bf16* from = panels.at<Bf16>(id(t) / kPanel) + id(t) % kPanel;
      Bf16* to = out.at<Bf16>(t);
      for (Index k = 0; k < depth; ++k) to[k] = from[k * kPanel];
    });
  };
}

}  // namespace kiln
