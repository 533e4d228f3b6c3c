// Attention in which all heads share one cached vector per token. The contract is in kernels/latent.py.
#pragma once

#include "arguments.h"
#include "decode.h"
#include "threads.h"

namespace kiln {

constexpr Index kLatentKeys = 16;   // widened at a time; with 576 values each they stay in L1
constexpr Index kLatentHeads = 16;  // share one widening

// Rows in pages: [blocks, rows per block, width], and each request's blocks.
struct Pages {
  Array rows, table;

  Pages(Arguments& arguments, const char* name, unsigned types, unsigned access)
      : rows(arguments.array(name, types, 3, access)), table(arguments.array("block table", kInt32, 2, access & kOptional)) {
    require(bool(rows) == bool(table), "a cache and its block table go together");
    require(!rows || rows.shape[1] > 0, "a block must hold a row");
  }

  void check(Index request, Index row) const {
    require(row / rows.shape[1] < table.shape[1], "a request is longer than its block table");
    const Index block = *table.at<int>(request, row / rows.shape[1]);
    require(block >= 0 && block < rows.shape[0], "a block is outside the cache");
  }

  // `to` has room for the width, rounded up to two vectors; what is past the width becomes zero.
  void widen(float* to, Index request, Index row) const {
    const Index width = rows.shape[2];
    const char* from = rows.at<char>(*table.at<int>(request, row / rows.shape[1]), row % rows.shape[1]);
    for (Index k = 0; k < width; k += 2 * kLanes) {
      Pair pair{};
      auto read = [&](auto* values) {
        pair.low = load(values + k, width - k);
        if (k + kLanes < width) pair.high = load(values + k + kLanes, width - k - kLanes);
      };
      if (rows.type == kFp8) {
        Fp8 tail[2 * kLanes] = {};
        const Fp8* codes = reinterpret_cast<const Fp8*>(from) + k;
        if (width - k < 2 * kLanes) codes = static_cast<Fp8*>(std::memcpy(tail, codes, width - k));
        pair = load_pair(codes);
      } else if (rows.type == kBf16) {
        read(reinterpret_cast<const Bf16*>(from));
      } else {
        read(reinterpret_cast<const float*>(from));
      }
      store(to + k, pair.low), store(to + k + kLanes, pair.high);
    }
  }
};

// `keys` is [kLatentKeys, stride]; those from `count` on are zero, and score -infinity.
[[gnu::flatten]] inline void score_keys(const float* query, const float* keys, Index count, Index stride, float* scores) {
  for (Index first = 0; first < kLatentKeys; first += 8) {
    Floats dots[8] = {};
    for (Index k = 0; first < count && k < stride; k += kLanes) {
      const Floats q = load(query + k);
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) dots[i] += q * load(keys + (first + i) * stride + k);
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) scores[first + i] = first + i < count ? sum_of(dots[i]) : -kInfinity;
  }
}

// mixed = mixed * fade + weights x keys
[[gnu::flatten]] inline void mix_keys(const float* weights, const float* keys, Index stride, float fade, float* mixed, Index width) {
  for (Index k = 0; k < width; k += 2 * kLanes) {
    Floats sums[4] = {load(mixed + k) * fade, load(mixed + k + kLanes) * fade};  // even keys, then odd ones
#pragma GCC unroll 16
    for (int i = 0; i < kLatentKeys; ++i) {
      sums[i % 2 * 2] += weights[i] * load(keys + i * stride + k);
      sums[i % 2 * 2 + 1] += weights[i] * load(keys + i * stride + k + kLanes);
    }
    store(mixed + k, sums[0] + sums[2]), store(mixed + k + kLanes, sums[1] + sums[3]);
  }
}

// A softmax that takes its keys a few at a time: one head's largest score so far, and the sum of its weights.
struct RunningSoftmax {
  float peak, total;

  [[gnu::flatten]] void add(const float* query, const float* keys, Index count, Index stride, float* mixed, Index mixed_width) {
    float scores[kLatentKeys], highest = peak;
    score_keys(query, keys, count, stride, scores);
    for (float score : scores) highest = std::max(highest, score);
    const float fade = exponential(splat(peak - highest))[0];
    Floats weights{};
    for (Index i = 0; i < kLatentKeys; i += kLanes) {
      const Floats weight = exponential(load(scores + i) - highest);
      store(scores + i, weight), weights += weight;
    }
    peak = highest, total = total * fade + sum_of(weights);
    mix_keys(scores, keys, stride, fade, mixed, mixed_width);
  }
};

// Some heads of one token over the FP8 rows [begin, end). Leaves their results in `mixed`, laid out as `queries` are.
inline void decode_latent(const Rounding& rounding, const Pages& cache, Index request, Index begin, Index end, const float* queries,
                          Index heads, Index stride, const float* sinks, float* mixed, Index mixed_width) {
  static thread_local Scratch<float> scratch;
  const Index width = round_up(mixed_width, 2 * kLanes), step = Rounding::row_length(width), blocks = ceil_div(end, kBlock) - begin / kBlock;
  float* const keys = scratch.reserve(kBlock * stride + heads * (kBlock + blocks * step));
  float *const scores = keys + kBlock * stride, *const sums = scores + heads * kBlock;
  std::fill_n(sums, blocks * heads * step, 0.0f);
  for (Index b = 0; b < blocks; ++b) {
    const Index base = (begin / kBlock + b) * kBlock, from = std::max(base, begin), count = std::min(end, base + kBlock) - from;
    float* const rows = sums + b * heads * step;
    for (Index i = 0; i < count; ++i) cache.widen(keys + i * stride, request, from + i);
    std::fill(keys + count * stride, keys + round_up(count, kLatentKeys) * stride, 0.0f);
    for (Index i = 0; i < count; i += kLatentKeys)
      for (Index h = 0; h < heads; ++h) score_keys(queries + h * stride, keys + i * stride, count - i, stride, scores + h * kBlock + i);
    for (Index h = 0; h < heads; ++h) rounding.weigh(scores + h * kBlock, 0, int(count), 0, rows + h * step + width);
    for (Index i = 0; i < count; i += kLatentKeys)
      for (Index h = 0; h < heads; ++h) mix_keys(scores + h * kBlock + i, keys + i * stride, stride, 1, rows + h * step, width);
  }
  for (Index h = 0; h < heads; ++h) {
    rounding.join(sums + h * step, blocks, heads * step, width, sinks ? sinks + h : nullptr);
    std::copy_n(sums + h * step, width, mixed + h * stride);
  }
}

inline Work bind_latent_attention(Arguments& arguments) {
  Array out = arguments.array("out", kReal, 3, kWrite), q = arguments.array("q", kReal, 3);
  Array latent = arguments.array("latent", kReal, 2), slots = arguments.array("slots", kInt64, 1);
  Array starts = arguments.array("query_starts", kInt32, 1), lengths = arguments.array("lengths", kInt32, 1);
  const Pages cache(arguments, "cache", kReal | kFp8, kWrite), pooled(arguments, "pooled cache", kReal, kOptional);
  Array chosen = arguments.array("chosen", kInt32, 2, kOptional), sinks = arguments.array("sinks", kFloat32, 1, kOptional);
  const float softmax_scale = arguments.number("softmax_scale");
  const Index window = arguments.count("window");
  const Rounding rounding(arguments);
  const float limit = rounding.limit;

  const Index tokens = q.shape[0], heads = q.shape[1], width = q.shape[2], out_width = out.shape[2];
  const Index requests = lengths.shape[0], block_size = cache.rows.shape[1];
  require(out_width > 0 && out_width <= width, "out must be at most as wide as q");
  require((cache.rows.type == kFp8) == (limit != 0), "an FP8 cache and a rounding go together");
  require(bool(chosen) == bool(pooled.rows) && !(chosen && limit), "pooled rows need a choice, and no rounding");
  out.expect({tokens, heads, out_width}), latent.expect({tokens, width}), slots.expect({tokens});
  starts.expect({requests + 1}), chosen.expect({tokens, chosen.shape[1]}), sinks.expect({heads});
  for (const Pages& pages : {cache, pooled}) {
    pages.rows.expect({pages.rows.shape[0], pages.rows.shape[1], width});
    pages.table.expect({requests, pages.table.shape[1]});
  }

  return [=] {
    auto oldest = [window](Index position) { return window ? std::max<Index>(position + 1 - window, 0) : 0; };
    std::vector<std::pair<Index, Index>> places;  // each token's request and position
    require(*starts.at<int>(0) == 0 && *starts.at<int>(requests) == tokens, "query_starts must run from 0 to the tokens");
    for (Index request = 0; request < requests; ++request) {
      const Index end = *starts.at<int>(request + 1), count = end - *starts.at<int>(request), length = *lengths.at<int>(request);
      require(count >= 0 && count <= length && end <= tokens, "a request has more new tokens than its length");
      for (Index block = oldest(length - count) / block_size; count && block * block_size < length; ++block)
        cache.check(request, block * block_size);
      for (Index position = length - count; position < length; ++position) places.push_back({request, position});
    }
    for (Index t = 0; t < tokens; ++t) {
      require(*slots.at<Index>(t) < cache.rows.shape[0] * block_size, "a slot is outside the cache");
      for (Index i = 0; i < chosen.shape[1]; ++i)
        if (const Index row = *chosen.at<int>(t, i); row >= 0) pooled.check(places[t].first, row);
    }

    for_each_row(tokens, width, [&](Index t) {
      const Index slot = *slots.at<Index>(t);
      char* to = slot < 0 ? nullptr : cache.rows.at<char>(slot / block_size, slot % block_size);
      for (Index k = 0; to && k < width; k += kLanes) {
        const Floats value = latent.get(t, k, width);
        if (limit) store(reinterpret_cast<Fp8*>(to) + k, round_to_fp8(value * (1 / rounding.k_scale), limit), width - k);
        else if (cache.rows.type == kBf16) store(reinterpret_cast<Bf16*>(to) + k, value, width - k);
        else store(reinterpret_cast<float*>(to) + k, value, width - k);
      }
    });

    const Index stride = round_up(width, 2 * kLanes), groups = ceil_div(heads, kLatentHeads);
    parallel_for(tokens * groups, [&](Index task) {
      static thread_local Scratch<float> scratch;
      const Index t = task / groups, first = task % groups * kLatentHeads, count = std::min(kLatentHeads, heads - first);
      const Index request = places[t].first, position = places[t].second;
      float* const queries = scratch.reserve((2 * kLatentHeads + kLatentKeys) * stride);
      float *const mixed = queries + count * stride, *const keys = mixed + count * stride;
      std::fill(queries, keys, 0.0f);
      RunningSoftmax softmax[kLatentHeads];
      for (Index h = 0; h < count; ++h) {
        softmax[h] = sinks ? RunningSoftmax{*sinks.at<float>(first + h), 1} : RunningSoftmax{-kInfinity, 0};
        for (Index k = 0; k < width; k += kLanes) {
          const Floats value = q.type == kBf16 ? load(q.at<Bf16>(t, first + h) + k, width - k) : load(q.at<float>(t, first + h) + k, width - k);
          store(queries + h * stride + k, limit ? rounding.query(value, softmax_scale) : value * softmax_scale);
        }
      }

      Index held = 0;
      auto flush = [&] {
        std::fill(keys + held * stride, keys + kLatentKeys * stride, 0.0f);
        for (Index h = 0; held && h < count; ++h) softmax[h].add(queries + h * stride, keys, held, stride, mixed + h * stride, out_width);
        held = 0;
      };
      auto take = [&](const Pages& pages, Index row) {
        pages.widen(keys + held * stride, request, row);
        if (++held == kLatentKeys) flush();
      };
      if (limit) {
        decode_latent(rounding, cache, request, oldest(position), position + 1, queries, count, stride,
                      sinks ? sinks.at<float>(first) : nullptr, mixed, out_width);
      } else {
        for (Index row = oldest(position); row <= position; ++row) take(cache, row);
        for (Index i = 0; i < chosen.shape[1]; ++i)
          if (const Index row = *chosen.at<int>(t, i); row >= 0) take(pooled, row);
        flush();
      }

      for (Index h = 0; h < count; ++h)
        for (Index k = 0; k < out_width; k += kLanes) {
          const Floats value = load(mixed + h * stride + k) * (limit ? 1 : 1 / softmax[h].total);
          if (out.type == kBf16) store(out.at<Bf16>(t, first + h) + k, value, out_width - k);
          else store(out.at<float>(t, first + h) + k, value, out_width - k);
        }
    });
  };
}

}  // namespace kiln
