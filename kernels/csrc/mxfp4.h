// A whole layer of clamped SwiGLU experts, straight from MXFP4. The contract and the layout are in kernels/mxfp4.py.
#pragma once

#include "experts.h"

namespace kiln {

constexpr Index kRowBlock = 128;  // output rows whose bytes lie side by side
constexpr Index kScaleGroup = 32;

struct Mxfp4Weights {
  Array codes;   // [experts, row blocks, depth / 2, kRowBlock]
  Array scales;  // [experts, row blocks, depth / kScaleGroup, kRowBlock]

  Index experts() const { return codes.shape[0]; }
  Index columns() const { return codes.shape[1] * kRowBlock; }
  Index depth() const { return 2 * codes.shape[2]; }

  explicit Mxfp4Weights(Arguments& arguments)
      : codes(arguments.array("codes", kFp8, 4, kDense)), scales(arguments.array("scales", kBf16, 4, kDense)) {
    require(columns() > 0 && depth() > 0 && depth() % kChunk == 0, "codes must be padded to whole blocks");
    codes.expect({experts(), codes.shape[1], depth() / 2, kRowBlock});
    scales.expect({experts(), codes.shape[1], depth() / kScaleGroup, kRowBlock});
  }
};

// kChunk x kPanel weights as float32. A level times a power of two is exact, so the scale costs no precision.
[[gnu::flatten]] inline void widen_panel(float* to, const Fp8* codes, const Bf16* scales, const Fp8* ahead) {
  for (Index group = 0; group < kChunk / kScaleGroup; ++group) {
    Floats scale[kPanelVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kPanelVectors; ++v) scale[v] = load(scales + group * kRowBlock + v * kLanes);
    for (Index pair = 0; pair < kScaleGroup / 2; ++pair, codes += kRowBlock, ahead += kPanel, to += 2 * kPanel) {
      __builtin_prefetch(ahead);
#pragma GCC unroll 8
      for (int v = 0; v < kPanelVectors; ++v) {
        const Pair levels = load_nibbles(codes + v * kLanes);
        store(to + v * kLanes, levels.low * scale[v]);
        store(to + kPanel + v * kLanes, levels.high * scale[v]);
      }
    }
  }
}

// sums[rows, columns] for every span. Each task takes one expert's row block, and reads its bytes front to back.
inline void multiply_mxfp4(const std::vector<Span>& spans, const Activations& x, const Mxfp4Weights& weights, float* sums) {
  const Index blocks = weights.codes.shape[1], columns = weights.columns();
  parallel_for(spans.size() * blocks, [&](Index task) {
    const Span span = spans[task / blocks];
    const Index block = task % blocks;
    alignas(64) float panel[kChunk * kPanel];
    for (Index k = 0; k < weights.depth(); k += kChunk) {
      const Fp8* codes = weights.codes.at<Fp8>(span.matrix, block) + k / 2 * kRowBlock;
      const Bf16* scales = weights.scales.at<Bf16>(span.matrix, block) + k / kScaleGroup * kRowBlock;
      for (Index n = 0; n < kRowBlock; n += kPanel) {
        widen_panel(panel, codes + n, scales + n, codes + (kRowBlock + n) * (kChunk / 2));
        for (Index row = span.first_row, end = row + span.rows; row < end; row += kTileRows) {
          const Tile<float> tile{x.at(row, k), panel, kPanel, kChunk, sums + row * columns + block * kRowBlock + n, columns, k > 0, nullptr};
          multiply_rows<false>(std::min<Index>(kTileRows, end - row), tile, nullptr, std::make_integer_sequence<int, kTileRows>());
        }
      }
    }
  });
}

inline Work bind_mxfp4_experts(Arguments& arguments) {
  Array out = arguments.array("out", kReal, 2, kWrite), x = arguments.array("x", kReal, 2);
  Array ids = arguments.array("ids", kInt32, 2), shares = arguments.array("shares", kFloat32, 2);
  const Mxfp4Weights gate_up(arguments), down(arguments);
  const float clamp = arguments.number("clamp"), limit = arguments.limit(true);
  const Index tokens = x.shape[0], hidden = x.shape[1], inner = down.depth(), top_k = ids.shape[1];
  require(clamp > 0, "clamp must be positive");
  require(down.experts() == gate_up.experts() && gate_up.columns() == 2 * inner && down.columns() == gate_up.depth(),
          "gate_up and down do not fit together");
  require(round_up(hidden, kChunk) == gate_up.depth(), "x does not fit the experts");
  out.expect({tokens, hidden});
  for (const Array& array : {ids, shares}) array.expect({tokens, top_k});

  return [=] {
    static thread_local Scratch<float> scratch;
    Grouping grouping(ids, {}, down.experts());
    std::vector<Span>& spans = grouping.spans;
    spans.erase(std::remove_if(spans.begin(), spans.end(), [](const Span& span) { return span.rows == 0; }), spans.end());
    const Index rows = grouping.rows.size(), depth = gate_up.depth();
    float* const sums = scratch.reserve(rows * std::max(2 * inner, depth));
    const bool narrow = x.type == kBf16;
    auto handed_on = [narrow](Floats value) { return narrow ? round_to_bf16(value) : value; };

    const Activations inputs(rows, depth);
    for_each_row(rows, depth, [&](Index row) {
      const Index token = grouping.rows[row].token;
      inputs.fill(row, depth, limit, nullptr, [&](Index k, Index) { return k < hidden ? x.get(token, k, hidden) : Floats{}; });
    });
    multiply_mxfp4(spans, inputs, gate_up, sums);

    // The activated rows take over the memory of the inputs, and of their scales.
    const std::vector<float> input_scales(inputs.scales, inputs.scales + rows);
    const Activations activated(rows, inner);
    for_each_row(rows, 2 * inner, [&](Index choice) {
      const Index row = grouping.row_of_choice[choice];
      const float share = *shares.at<float>(choice / top_k, choice % top_k), scale = input_scales[row];
      const float* projected = sums + row * 2 * inner;
      activated.fill(row, inner, limit, nullptr, [&](Index k, Index) {
        Floats gate = handed_on(load(projected + k) * scale), up = handed_on(load(projected + inner + k) * scale);
        gate = gate > clamp ? splat(clamp) : gate;
        up = up > clamp ? splat(clamp) : up < -clamp ? splat(-clamp) : up;
        return handed_on(gate * sigmoid(gate) * up * share);
      });
    });
    multiply_mxfp4(spans, activated, down, sums);

    for_each_row(tokens, top_k * hidden, [&](Index token) {
      for (Index k = 0; k < hidden; k += kLanes) {
        Floats sum{};
        for (Index i = 0; i < top_k; ++i) {
          const Index row = grouping.row_of_choice[token * top_k + i];
          sum += handed_on(load(sums + row * depth + k) * activated.scales[row]);
        }
        out.put(token, k, hidden, sum);
      }
    });
  };
}

}  // namespace kiln
