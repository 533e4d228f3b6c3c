// How vllm-gaudi rounds a decode step over an FP8 cache. The contract is reference_decode in kernels/attention.py.
//
// It takes a softmax over each block of 128 tokens, and joins the blocks by two FP8 products that have no scales.
#pragma once

#include "arguments.h"
#include "tile.h"

namespace kiln {

constexpr Index kBlock = 128;
static_assert(kBlock == kChunk, "a block's weights are the left side of one tile");

struct Rounding {
  float limit, q_scale, k_scale, v_scale;
  bool rounds_sums;

  explicit Rounding(Arguments& arguments)
      : limit(arguments.limit(true)), q_scale(arguments.number("q_scale")), k_scale(arguments.number("k_scale")),
        v_scale(arguments.number("v_scale")), rounds_sums(arguments.count("rounds_sums")) {
    require(q_scale > 0 && k_scale > 0 && v_scale > 0, "scales must be positive");
  }

  Floats unscaled(Floats x) const { return round_to_fp8(round_to_bf16(x), limit); }

  // In units of q_scale.
  Floats query(Floats q, float softmax_scale) const { return round_to_fp8(unscaled(q * softmax_scale) * (1 / q_scale), limit); }

  // One head's block is a row of `width` sums of weight times code, followed by these two.
  enum { kPeak, kTotal };
  static Index row_length(Index width) { return width + kLanes; }

  // Turns kBlock products of codes, of which [from, to) are visible, into weights.
  [[gnu::flatten]] void weigh(float* scores, int from, int to, float soft_cap, float* tail) const {
    const float factor = q_scale * k_scale * kWideningFactor<Fp8>;
    Floats peaks = splat(-kInfinity), sum{};
    for (int j = 0; j < kBlock; j += kLanes) {
      const Ints key = lane_numbers() + j;
      Floats score = load(scores + j) * factor;
      if (soft_cap) score = soft_cap * hyperbolic_tangent(score / soft_cap);
      score = ((key >= from) & (key < to)) ? round_to_bf16(score) : splat(-kInfinity);
      store(scores + j, score), peaks = larger(peaks, score);
    }
    const float peak = max_of(peaks);
    for (int j = 0; j < kBlock; j += kLanes) {
      const Floats weight = round_to_bf16(exponential(round_to_bf16(load(scores + j) - peak)));
      sum += weight;
      store(scores + j, round_to_fp8(weight, limit));
    }
    tail[kPeak] = peak, tail[kTotal] = round_to_bf16(splat(sum_of(sum)))[0];
  }

  // Joins one head's blocks, which lie `step` apart, into the first. `sink` may be null.
  [[gnu::flatten]] void join(float* rows, Index blocks, Index step, Index width, const float* sink) const {
    float peak = sink ? *sink : -kInfinity;
    for (Index b = 0; b < blocks; ++b) peak = std::max(peak, rows[b * step + width + kPeak]);
    const auto narrow = [this](Floats x) { return rounds_sums ? round_to_bf16(x) : x; };
    const auto share = [&](Index b) { return narrow(exponential(narrow(splat(rows[b * step + width + kPeak] - peak)))); };
    const auto own = [&](Index b) { return narrow(share(b) * rows[b * step + width + kTotal]); };

    Floats total = sink ? exponential(splat(*sink - peak)) : Floats{};
    for (Index b = 0; b < blocks; ++b) total += rounds_sums ? unscaled(own(b)) : own(b);
    if (rounds_sums) total = unscaled(total);
    for (Index b = 0; b < blocks; ++b) {
      const Floats rescale = round_to_bf16(share(b) / larger(total, own(b)));
      for (Index d = 0; d < width; d += kLanes) {
        const Floats part = unscaled(round_to_bf16(load(rows + b * step + d) * (v_scale * kWideningFactor<Fp8>)) * rescale);
        store(rows + d, b ? load(rows + d) + part : part);
      }
    }
  }
};

}  // namespace kiln
