// Causal attention over a paged cache. The contract and the cache's layout are in kernels/attention.py.
//
// A page holds 32 tokens of one head: values as [32, head_size], then keys as [head_size, 32]. Both are panels for
// the register tile as they lie. Values come first because the tile reads 32 columns even where a head ends sooner.
#pragma once

#include "arguments.h"
#include "decode.h"
#include "threads.h"

namespace kiln {

constexpr Index kPage = kPanel;

struct Attention {
  Array out, q, k, v, cache, slots, block_table, query_starts, lengths, sinks;
  float softmax_scale, soft_cap;
  Index window;
  Rounding rounding;

  Index kv_heads() const { return cache.shape[1]; }
  Index block_size() const { return cache.shape[2]; }
  Index head_size() const { return q.shape[2]; }
  Index group() const { return q.shape[1] / kv_heads(); }
  Index first_visible(Index position) const { return window ? std::max<Index>(0, position - window + 1) : 0; }

  // Consecutive tokens of one request, with every query head that shares a key head.
  struct Queries {
    Index request, kv_head, first_token, tokens, first_position;
    const Bf16* staged;  // if not null, this head's pages from the first that is visible, in place of the cache's
    Index staged_from;   // that page's first position
  };

  template <class T>
  T* page(Index block, Index kv_head, Index offset) const {
    return cache.at<T>(block, kv_head) + offset / kPage * kPage * 2 * head_size();
  }

  template <class T>
  const T* page_at(const Queries& queries, Index position) const {
    if constexpr (sizeof(T) == 2)
      if (queries.staged) return queries.staged + (position / kPage * kPage - queries.staged_from) * 2 * head_size();
    return page<T>(block_table.at<int>(queries.request)[position / block_size()], queries.kv_head, position % block_size());
  }

  // Puts one head of a new token at its place in a page.
  template <class T>
  [[gnu::flatten]] void write(T* page, Index place, Index token, Index head) const {
    const Index size = head_size();
    const auto read = [&](const Array& x, float scale, Index d, Index count) {
      const Floats value = load(x.at<Bf16>(token, head) + d, count);
      return sizeof(T) == 1 ? round_to_fp8(value * (1 / scale), rounding.limit) : value;
    };
    T *const values = page + place * size, *const keys = page + kPage * size + place;
    for_each_vector(size, [&](Index d, Index count) {
      store(values + d, read(v, rounding.v_scale, d, count), count);
      T key[kLanes];
      store(key, read(k, rounding.k_scale, d, count));
#pragma GCC unroll 16
      for (Index i = 0; i < count; ++i) keys[(d + i) * kPage] = key[i];
    });
  }

  // Lays the queries out as the left side of tiles, through take(values).
  template <class Take>
  [[gnu::flatten]] void gather(const Queries& queries, float* left, const Take take) const {
    const Index heads = group(), rows = queries.tokens * heads;
    for (Index r = 0; r < rows; ++r) {
      const Bf16* from = q.at<Bf16>(queries.first_token + r / heads, queries.kv_head * heads + r % heads);
      for_each_vector(head_size(), [&](std::size_t d, Index count) {
        store(left + (d / kChunk * rows + r) * kChunk + d % kChunk, take(load(from + d, count)));
      });
    }
  }

  // The products with the keys of [first_page, stop), which lie in one chunk.
  template <class T>
  void score(const Queries& queries, const float* left, Index first_page, Index stop, float* scores) const {
    const Index size = head_size(), rows = queries.tokens * group();
    for (Index at = first_page; at < stop; at += kPage) {
      const T* values = page_at<T>(queries, at);
      for (Index d = 0; d < size; d += kChunk)
        multiply_panel(rows, Tile<T>{left + d * rows, values + (size + d) * kPage, kPage, std::min(kChunk, size - d),
                                     scores + at - first_page, kChunk, d > 0, values + d * kPage});
    }
  }

  // Adds the weighted values of that chunk to `sums`, whose rows lie `stride` apart.
  template <class T>
  void mix(const Queries& queries, const float* weights, Index first_page, Index stop, float* sums, Index stride) const {
    const Index size = head_size(), rows = queries.tokens * group();
    const Index begin = first_visible(queries.first_position), end = queries.first_position + queries.tokens;
    // Slots outside [begin, end) may hold anything, and zero times NaN is NaN, so they are not read.
    for (Index at = first_page; at < stop; at += kPage) {
      const Index from = std::max(at, begin), to = std::min(at + kPage, stop);
      const T* values = page_at<T>(queries, at) + (from - at) * size;
      const T* later_keys = page_at<T>(queries, std::min(at + kChunk, end - 1)) + size * kPage;
      for (Index d = 0; d < size; d += kPanel)
        multiply_panel(rows, Tile<T>{weights + from - first_page, values + d, size, to - from, sums + d, stride, true,
                                     later_keys + d * kPage});
    }
  }

  // Turns one row's products into softmax weights, of which [from, to) are visible, and updates its running maximum
  // and sum. Returns the factor by which the row's earlier output shrinks. Maxima are kept in powers of two.
  [[gnu::flatten]] float soften(float* scores, int count, int from, int to, float factor, float& peak, float& total) const {
    if (const float cap = soft_cap) {
      for (int j = 0; j < count; j += kLanes) store(scores + j, hyperbolic_tangent(load(scores + j) * (factor / cap)));
      factor = cap;
    }
    factor *= kLog2E;
    auto hide = [&](int j) {
      const Ints key = lane_numbers() + j;
      store(scores + j, ((key >= from) & (key < to)) ? load(scores + j) : splat(-kInfinity));
    };
    for (int j = 0; j < std::min(from, count); j += kLanes) hide(j);
    for (int j = std::max(to, 0) / kLanes * kLanes; j < count; j += kLanes) hide(j);

    Floats peaks = splat(-kInfinity), sum{};
    for (int j = 0; j < count; j += kLanes) peaks = larger(peaks, load(scores + j));
    const float highest = std::max(peak, max_of(peaks) * factor);
    const float shrink = highest == peak ? 1 : power_of_two(splat(peak - highest))[0];
    for (int j = 0; j < count; j += kLanes) {
      const Floats weight = power_of_two(load(scores + j) * factor - highest);
      sum += weight;
      store(scores + j, weight);
    }
    peak = highest;
    total = total * shrink + sum_of(sum);
    return shrink;
  }

  // Over BF16 pages, with the softmax in float32.
  void attend(const Queries& queries) const {
    static thread_local Scratch<float> scratch;
    const Index size = head_size(), width = round_up(size, kPanel), heads = group(), rows = queries.tokens * heads;
    float* const left = scratch.reserve(rows * (round_up(size, kChunk) + kChunk + width + 2));
    float* const scores = left + rows * round_up(size, kChunk);
    float* const sums = scores + rows * kChunk;
    float *const peaks = sums + rows * width, *const totals = peaks + rows;

    gather(queries, left, [](Floats x) { return x; });
    std::fill_n(sums, rows * width, 0.0f);
    for (Index r = 0; r < rows; ++r) {
      peaks[r] = sinks ? *sinks.at<float>(queries.kv_head * heads + r % heads) * kLog2E : std::numeric_limits<float>::lowest();
      totals[r] = sinks ? 1 : 0;
    }

    const Index begin = first_visible(queries.first_position), end = queries.first_position + queries.tokens;
    // Chunks start at multiples of kChunk, so that how a prompt was split does not change the order of the sums.
    for (Index base = begin / kChunk * kChunk; base < end; base += kChunk) {
      const Index first_page = std::max(base, begin / kPage * kPage), stop = std::min(end, base + kChunk);
      score<Bf16>(queries, left, first_page, stop, scores);
      for (Index r = 0; r < rows; ++r) {
        const Index position = queries.first_position + r / heads;
        const float shrink = soften(scores + r * kChunk, int(stop - first_page), int(first_visible(position) - first_page),
                                    int(std::min(position + 1, stop) - first_page), softmax_scale, peaks[r], totals[r]);
        for (Index d = 0; shrink != 1 && d < width; d += kLanes) store(sums + r * width + d, load(sums + r * width + d) * shrink);
      }
      mix<Bf16>(queries, scores, first_page, stop, sums, width);
    }

    for (Index r = 0; r < rows; ++r) {
      Bf16* to = out.at<Bf16>(queries.first_token + r / heads, queries.kv_head * heads + r % heads);
      const float scale = 1 / totals[r];
      for_each_vector(size, [&](Index d, Index count) { store(to + d, load(sums + r * width + d) * scale, count); });
    }
  }

  // One token over FP8 pages.
  void decode(const Queries& queries) const {
    static thread_local Scratch<float> scratch;
    const Index size = head_size(), width = round_up(size, kPanel), heads = group(), stride = Rounding::row_length(width);
    const Index begin = first_visible(queries.first_position), end = queries.first_position + 1;
    const Index blocks = ceil_div(end, kBlock) - begin / kBlock;
    float* const left = scratch.reserve(heads * (round_up(size, kChunk) + kBlock + blocks * stride));
    float* const scores = left + heads * round_up(size, kChunk);
    float* const sums = scores + heads * kBlock;

    gather(queries, left, [this](Floats x) { return rounding.query(x, softmax_scale); });
    std::fill_n(sums, blocks * heads * stride, 0.0f);
    for (Index b = 0; b < blocks; ++b) {
      const Index base = (begin / kBlock + b) * kBlock;
      const Index first_page = std::max(base, begin / kPage * kPage), stop = std::min(end, base + kBlock);
      float* const rows = sums + b * heads * stride;
      score<Fp8>(queries, left, first_page, stop, scores);
      for (Index h = 0; h < heads; ++h)
        rounding.weigh(scores + h * kBlock, int(begin - first_page), int(stop - first_page), soft_cap, rows + h * stride + width);
      mix<Fp8>(queries, scores, first_page, stop, rows, stride);
    }
    for (Index h = 0; h < heads; ++h) {
      const Index head = queries.kv_head * heads + h;
      rounding.join(sums + h * stride, blocks, heads * stride, width, sinks ? sinks.at<float>(head) : nullptr);
      Bf16* to = out.at<Bf16>(queries.first_token, head);
      for_each_vector(size, [&](Index d, Index count) { store(to + d, load(sums + h * stride + d), count); });
    }
  }

  // One request's prompt tokens over FP8 pages. They see each other unrounded, so all that they see is staged in BF16.
  void prefill(Queries* tasks, Index count) const {
    static thread_local Scratch<Bf16> scratch;
    const Queries first = tasks[0];
    const Index from = first_visible(first.first_position) / kPage * kPage, end = *lengths.at<int>(first.request);
    const Index pages = ceil_div(end - from, kPage), half = kPage * head_size();
    Bf16* const staged = scratch.reserve(kv_heads() * pages * 2 * half);
    parallel_for(kv_heads() * pages, [&](Index task) {
      const Index head = task / pages, at = from + task % pages * kPage;
      Bf16* const to = staged + task * 2 * half;
      const Fp8* codes = page<Fp8>(block_table.at<int>(first.request)[at / block_size()], head, at % block_size());
      for (Index i = 0; i < 2 * half; i += 2 * kLanes) {
        const float factor = (i < half ? rounding.v_scale : rounding.k_scale) * kWideningFactor<Fp8>;
        const Pair wide = load_pair(codes + i);
        store(to + i, wide.low * factor), store(to + i + kLanes, wide.high * factor);
      }
      for (Index position = std::max(at, first.first_position); position < std::min(at + kPage, end); ++position)
        write(to, position - at, first.first_token + position - first.first_position, head);
    });
    for (Index i = 0; i < count; ++i) tasks[i].staged = staged + tasks[i].kv_head * pages * 2 * half, tasks[i].staged_from = from;
    parallel_for(count, [&](Index task) { attend(tasks[task]); });
  }

  // Checks every index before anything is written.
  std::vector<Queries> plan() const {
    const Index tokens = q.shape[0], requests = lengths.shape[0], step = ceil_div(96, group());
    const int* starts = query_starts.at<int>();
    require(starts[0] == 0 && starts[requests] == tokens, "query_starts must run from 0 to the number of tokens");
    for (Index t = 0; t < tokens; ++t) require(*slots.at<Index>(t) < cache.shape[0] * block_size(), "a slot is outside the cache");
    std::vector<Queries> tasks;
    for (Index request = 0; request < requests; ++request) {
      const Index count = Index(starts[request + 1]) - starts[request], length = *lengths.at<int>(request);
      require(count >= 0 && starts[request + 1] <= tokens, "query_starts must not decrease");
      require(count <= length && length <= block_table.shape[1] * block_size(), "a length does not fit its queries or its blocks");
      const int* blocks = block_table.at<int>(request);
      for (Index i = first_visible(length - count) / block_size(); i < ceil_div(length, block_size()); ++i)
        require(blocks[i] >= 0 && blocks[i] < cache.shape[0], "a block is outside the cache");
      for (Index head = 0; head < kv_heads(); ++head)
        for (Index t = 0; t < count; t += step)
          tasks.push_back({request, head, starts[request] + t, std::min(step, count - t), length - count + t, nullptr, 0});
    }
    return tasks;
  }

  template <class T>
  void run() const {
    std::vector<Queries> tasks = plan();
    for_each_row(q.shape[0], 4 * kv_heads() * head_size(), [&](Index token) {
      const Index slot = *slots.at<Index>(token);
      for (Index head = 0; slot >= 0 && head < kv_heads(); ++head)
        write(page<T>(slot / block_size(), head, slot % block_size()), slot % kPage, token, head);
    });
    if (sizeof(T) == 2) return parallel_for(tasks.size(), [&](Index task) { attend(tasks[task]); });

    const int* starts = query_starts.at<int>();
    const auto decodes = [=](const Queries& task) { return starts[task.request + 1] - starts[task.request] == 1; };
    auto next = std::stable_partition(tasks.begin(), tasks.end(), decodes);
    parallel_for(next - tasks.begin(), [&](Index task) { decode(tasks[task]); });
    while (next != tasks.end()) {
      const auto last = std::find_if(next, tasks.end(), [&](const Queries& task) { return task.request != next->request; });
      prefill(&*next, last - next);
      next = last;
    }
  }
};

inline Work bind_attention(Arguments& arguments) {
  const Attention a{arguments.array("out", kBf16, 3, kWrite),
                    arguments.array("q", kBf16, 3),
                    arguments.array("k", kBf16, 3),
                    arguments.array("v", kBf16, 3),
                    arguments.array("cache", kBf16 | kFp8, 4, kWrite),
                    arguments.array("slots", kInt64, 1),
                    arguments.array("block_table", kInt32, 2),
                    arguments.array("query_starts", kInt32, 1),
                    arguments.array("lengths", kInt32, 1),
                    arguments.array("sinks", kFloat32, 1, kOptional),
                    arguments.number("softmax_scale"),
                    arguments.number("soft_cap"),
                    arguments.count("window"),
                    Rounding(arguments)};
  const Index tokens = a.q.shape[0], heads = a.q.shape[1], size = a.head_size(), requests = a.lengths.shape[0];
  const bool fp8 = a.cache.type == kFp8;
  require(size > 0 && heads > 0 && a.kv_heads() > 0 && heads % a.kv_heads() == 0, "query heads must be a multiple of key heads");
  require(a.block_size() > 0 && a.block_size() % kPage == 0, "the block size must be a multiple of 32");
  a.cache.expect({a.cache.shape[0], a.kv_heads(), a.block_size(), 2 * size});
  require(a.cache.stride[2] == 2 * size * (fp8 ? 1 : 2), "each head of a cache block must be contiguous");
  require(fp8 == (a.rounding.limit != 0), "an FP8 cache needs scales, and a BF16 cache takes none");
  require(a.softmax_scale > 0 && a.soft_cap >= 0, "the softmax scale and the soft cap must be positive");
  a.out.expect({tokens, heads, size});
  a.k.expect({tokens, a.kv_heads(), size});
  a.v.expect({tokens, a.kv_heads(), size});
  a.slots.expect({tokens});
  a.block_table.expect({requests, a.block_table.shape[1]});
  a.query_starts.expect({requests + 1});
  a.sinks.expect({heads});
  return [=] { fp8 ? a.run<Fp8>() : a.run<Bf16>(); };
}

}  // namespace kiln
