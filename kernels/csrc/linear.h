// Products of activations with packed FP8 or BF16 weights. The contract is in kernels/linear.py.
#pragma once

#include "arguments.h"
#include "threads.h"
#include "tile.h"

namespace kiln {

// A stack of packed matrices (one, or one per expert) and how their inputs are rounded.
struct Weights {
  Array values;        // [matrices, panels, depth, kPanel]
  Array scales;        // [matrices, 1 or one per chunk of depth, panels * kPanel]
  Array input_scales;  // [matrices]; absent when each token finds its own
  Index columns;
  float limit;  // 0: inputs are not rounded

  Index matrices() const { return values.shape[0]; }
  Index panels() const { return values.shape[1]; }
  Index depth() const { return values.shape[2]; }

  explicit Weights(Arguments& arguments)
      : values(arguments.array("weight", kFp8 | kBf16, 4, kDense)),
        scales(arguments.array("weight scale", kFloat32, 3, kDense | kOptional)),
        input_scales(arguments.array("input scale", kFloat32, 1, kOptional)),
        columns(arguments.count("columns")),
        limit(arguments.limit(true)) {
    require(columns > 0 && depth() > 0, "weight must not be empty");
    values.expect({matrices(), ceil_div(columns, kPanel), depth(), kPanel});
    scales.expect({matrices(), scales.shape[1] == 1 ? 1 : ceil_div(depth(), kChunk), panels() * kPanel});
    input_scales.expect({matrices()});
  }
};

// Rows of float32 in the order the tile reads them, [chunks, rows, kChunk], and each row's scale.
struct Activations {
  float *values, *scales;
  Index rows;

  Activations(Index rows, Index depth) : rows(rows) {
    static thread_local Scratch<float> scratch;
    values = scratch.reserve(rows * (round_up(depth, kChunk) + 1));
    scales = values + rows * round_up(depth, kChunk);
  }

  float* at(Index row, Index k) const { return values + (k / kChunk * rows + row) * kChunk + k % kChunk; }

  // `read(k)` gives the row's values from k on, zero past its end.
  template <class Read>
  void fill(Index row, const Weights& weights, Index matrix, const Read& read) const {
    const Index depth = weights.depth();
    const float limit = weights.limit;
    Floats peak{};
    for (Index k = 0; k < depth; k += kLanes) {
      Floats x = read(k);
      peak = larger(peak, magnitude(x));
      store(at(row, k), x);
    }
    scales[row] = 1;
    if (limit == 0) return;
    scales[row] = weights.input_scales ? *weights.input_scales.at<float>(matrix) : (max_of(peak) + 1e-8f) / limit;
    const float inverse = 1 / scales[row];
    for (Index k = 0; k < depth; k += kLanes) store(at(row, k), round_to_fp8(load(at(row, k)) * inverse, limit));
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

template <class T>
void multiply_block(const Block& block, const Activations& x, const Weights& weights, const Array& bias,
                    const Array& out) {
  static thread_local Scratch<float> scratch;
  const Index depth = weights.depth(), area = block.rows * kPanel;
  float* const sums = scratch.reserve((block.panels + 1) * area);
  float* const partial = sums + block.panels * area;
  const bool scale_per_chunk = weights.scales.shape[1] > 1;

  for (Index k = 0; k < depth; k += kChunk) {
    for (Index p = 0; p < block.panels; ++p) {
      const T* right = weights.values.at<T>(block.matrix, block.first_panel + p) + k * kPanel;
      float* total = sums + p * area;
      multiply_panel(block.rows, Tile<T>{x.at(block.first_row, k), right, kPanel, std::min(kChunk, depth - k),
                                         scale_per_chunk ? partial : total, kPanel, k > 0 && !scale_per_chunk,
                                         right + kChunk * kPanel});
      if (!scale_per_chunk) continue;
      const float* scales = weights.scales.at<float>(block.matrix, k / kChunk) + (block.first_panel + p) * kPanel;
      for (Index i = 0; i < area; i += kLanes)
        store(total + i, load(partial + i) * load(scales + i % kPanel) + (k ? load(total + i) : Floats{}));
    }
  }

  const Index first = block.first_panel * kPanel, end = std::min(weights.columns, first + block.panels * kPanel);
  const float* scales = weights.scales && !scale_per_chunk ? weights.scales.at<float>(block.matrix) : nullptr;
  for (Index r = 0; r < block.rows; ++r) {
    const float row_scale = x.scales[block.first_row + r] * kWideningFactor<T>;
    for (Index n = first; n < end; n += kLanes) {
      Floats y = load(sums + (n - first) / kPanel * area + r * kPanel + n % kPanel) * row_scale;
      if (scales) y *= load(scales + n);
      if (bias) y += load(bias.at<float>(n), end - n);
      out.put(block.first_row + r, n, end, y);
    }
  }
}

inline void multiply(const std::vector<Span>& spans, const Activations& x, const Weights& weights, const Array& bias,
                     const Array& out) {
  constexpr Index kBlockRows = 264;  // a chunk of these rows is 132 KiB, and stays in L2
  std::vector<Block> blocks;
  for (const Span& span : spans) {
    // Few rows wait on memory, so they read one panel straight through. Many rows reuse each chunk across panels.
    const Index width = span.rows <= 32 ? 1 : std::clamp<Index>(weights.panels() / (4 * Pool::threads), 1, 4);
    const Index parts = ceil_div(span.rows, kBlockRows);
    for (Index part = 0; part < parts; ++part) {
      const Index first = span.rows * part / parts, end = span.rows * (part + 1) / parts;
      for (Index panel = 0; panel < weights.panels(); panel += width)
        blocks.push_back({{span.matrix, span.first_row + first, end - first}, panel, std::min(width, weights.panels() - panel)});
    }
  }
  auto* kernel = weights.values.type == kFp8 ? multiply_block<Fp8> : multiply_block<Bf16>;
  parallel_for(blocks.size(), [&](Index task) { kernel(blocks[task], x, weights, bias, out); });
}

inline Work bind_linear(Arguments& arguments) {
  Array out = arguments.array("out", kReal, 2, kWrite), x = arguments.array("x", kReal, 2);
  Weights weights(arguments);
  Array bias = arguments.array("bias", kFloat32, 1, kOptional);
  const Index rows = x.shape[0], depth = weights.depth();
  require(weights.matrices() == 1, "weight must be one matrix");
  x.expect({rows, depth});
  out.expect({rows, weights.columns});
  bias.expect({weights.columns});
  return [=] {
    Activations inputs(rows, depth);
    for_each_row(rows, depth, [&](Index row) { inputs.fill(row, weights, 0, [&](Index k) { return x.get(row, k, depth); }); });
    multiply({{0, 0, rows}}, inputs, weights, bias, out);
  };
}

}  // namespace kiln
