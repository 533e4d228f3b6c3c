// Picking the largest few: experts for a token, and tokens from logits. The lower index always wins a tie.
// The contracts are in kernels/routing.py and kernels/logprobs.py.
#pragma once

#include "arguments.h"
#include "threads.h"

namespace kiln {

// The best `count` candidates so far, best first. Offer them in rising order of index.
class Leaders {
 public:
  struct Entry {
    float key;
    Index index;
  };

  explicit Leaders(Index count) : count_(count) { entries_.reserve(count + 1); }
  const Entry& operator[](Index rank) const { return entries_[rank]; }
  bool admits(float key) const { return Index(entries_.size()) < count_ || (count_ > 0 && key > entries_.back().key); }

  void offer(float key, Index index) {
    if (key != key) key = -kInfinity;
    if (!admits(key)) return;
    auto place = entries_.end();
    while (place != entries_.begin() && key > (place - 1)->key) --place;
    entries_.insert(place, {key, index});
    if (Index(entries_.size()) > count_) entries_.pop_back();
  }

 private:
  Index count_;
  std::vector<Entry> entries_;
};

inline Floats padded_with_lowest(const Array& x, Index row, Index k) {
  const Index left = x.shape[1] - k;
  const Floats value = x.get(row, k, x.shape[1]);
  return left >= kLanes ? value : lane_numbers() < int(left) ? value : splat(-kInfinity);
}

inline float log_sum_exp(const Array& x, Index row) {
  Floats peaks = splat(-kInfinity), sum{};
  for (Index k = 0; k < x.shape[1]; k += kLanes) peaks = larger(peaks, padded_with_lowest(x, row, k));
  const float peak = max_of(peaks);
  for (Index k = 0; k < x.shape[1]; k += kLanes) sum += exponential(padded_with_lowest(x, row, k) - peak);
  return peak + std::log(sum_of(sum));
}

enum class Scoring { kSigmoid, kSoftmax, kSqrtSoftplus };

inline Floats sqrt_softplus(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i] > 20 ? x[i] : std::log1p(std::exp(x[i])));
  return x;
}

inline Work bind_route(Arguments& arguments) {
  Array shares = arguments.array("shares", kFloat32, 2, kWrite), ids = arguments.array("ids", kInt32, 2, kWrite);
  Array logits = arguments.array("logits", kReal, 2), bias = arguments.array("bias", kFloat32, 1, kOptional);
  Array table = arguments.array("table", kInt32, 2, kOptional), token_ids = arguments.array("tokens", kInt64, 1, kOptional);
  const Index scoring = arguments.count("scoring");
  require(scoring <= Index(Scoring::kSqrtSoftplus), "unknown scoring");
  const bool softmax = Scoring(scoring) == Scoring::kSoftmax, renormalize = arguments.count("renormalize");
  const Index groups = arguments.count("groups"), top_groups = arguments.count("top_groups");
  const float factor = arguments.number("factor");
  const Index tokens = logits.shape[0], experts = logits.shape[1], top_k = ids.shape[1];
  require(top_groups > 0 && top_groups <= groups && experts % groups == 0, "groups must divide the experts, and include top_groups");
  const Index group_size = experts / groups;
  require(top_k > 0 && top_k <= top_groups * group_size, "top_k must be between 1 and the number of eligible experts");
  for (const Array& array : {ids, shares}) array.expect({tokens, top_k});
  bias.expect({experts});
  require(bool(table) == bool(token_ids), "a table and the tokens go together");
  table.expect({table.shape[0], top_k}), token_ids.expect({tokens});

  return [=] {
    auto listed = [&](Index token, Index i) { return Index(*table.at<int>(*token_ids.at<Index>(token), i)); };
    for (Index token = 0; table && token < tokens; ++token) {
      require(*token_ids.at<Index>(token) >= 0 && *token_ids.at<Index>(token) < table.shape[0], "a token id is outside the table");
      for (Index i = 0; i < top_k; ++i) require(listed(token, i) >= 0 && listed(token, i) < experts, "an expert id is out of range");
    }
    for_each_row(tokens, 16 * experts, [&](Index token) {
      static thread_local Scratch<float> scratch;
      float* scores = scratch.reserve(round_up(experts, kLanes));
      const float normalizer = softmax ? log_sum_exp(logits, token) : 0;
      for (Index e = 0; e < experts; e += kLanes) {
        const Floats logit = logits.get(token, e, experts);
        store(scores + e, softmax ? exponential(logit - normalizer) : Scoring(scoring) == Scoring::kSigmoid ? sigmoid(logit) : sqrt_softplus(logit));
      }
      auto key = [&](Index e) { return scores[e] + (bias ? *bias.at<float>(e) : 0); };

      Leaders best_groups(top_groups), best(top_k);
      for (Index group = 0; group < groups; ++group) {
        Leaders two(2);
        for (Index e = group * group_size; e < (group + 1) * group_size; ++e) two.offer(key(e), e);
        best_groups.offer(two[0].key + (bias && group_size > 1 ? two[1].key : 0), group);
      }
      std::vector<bool> eligible(groups);
      for (Index i = 0; i < top_groups; ++i) eligible[best_groups[i].index] = true;
      for (Index e = 0; e < experts; ++e)
        if (eligible[e / group_size]) best.offer(key(e), e);

      auto chosen = [&](Index i) { return table ? listed(token, i) : best[i].index; };
      float total = 1e-20f;
      for (Index i = 0; i < top_k; ++i) total += scores[chosen(i)];
      for (Index i = 0; i < top_k; ++i) {
        *ids.at<int>(token, i) = int(chosen(i));
        *shares.at<float>(token, i) = scores[chosen(i)] * (renormalize ? factor / total : factor);
      }
    });
  };
}

inline Work bind_top_tokens(Arguments& arguments) {
  Array ids = arguments.array("ids", kInt64, 2, kWrite), logits = arguments.array("logits", kReal, 2);
  const Index rows = logits.shape[0], vocabulary = logits.shape[1], count = ids.shape[1];
  ids.expect({rows, count});
  require(count <= vocabulary, "more tokens were asked for than the vocabulary has");
  return [=] {
    for_each_row(count ? rows : 0, vocabulary, [&](Index row) {
      constexpr Index kRun = 128;  // most runs hold no new leader, and one maximum rules them out
      Leaders best(count);
      for (Index first = 0; first < vocabulary; first += kRun) {
        const Index end = std::min(vocabulary, first + kRun);
        float run[kRun];
        Floats peaks = splat(-kInfinity);
        for (Index k = first; k < end; k += kLanes) {
          const Floats value = padded_with_lowest(logits, row, k);
          peaks = larger(value, peaks);
          store(run + k - first, value);
        }
        if (!best.admits(max_of(peaks))) continue;
        for (Index k = first; k < end; ++k) best.offer(run[k - first], k);
      }
      for (Index i = 0; i < count; ++i) *ids.at<Index>(row, i) = best[i].index;
    });
  };
}

inline Work bind_score_tokens(Arguments& arguments) {
  Array logprobs = arguments.array("logprobs", kFloat32, 2, kWrite), ranks = arguments.array("ranks", kInt64, 1, kWrite);
  Array logits = arguments.array("logits", kReal, 2), ids = arguments.array("ids", kInt64, 2);
  const Index rows = logits.shape[0], vocabulary = logits.shape[1], count = ids.shape[1];
  require(count > 0, "ids must name at least one token per row");
  for (const Array& array : {ids, logprobs}) array.expect({rows, count});
  ranks.expect({rows});
  return [=] {
    for (Index row = 0; row < rows; ++row)
      for (Index i = 0; i < count; ++i)
        require(*ids.at<Index>(row, i) >= 0 && *ids.at<Index>(row, i) < vocabulary, "a token id is outside the vocabulary");
    for_each_row(rows, vocabulary, [&](Index row) {
      auto logit = [&](Index i) { return logits.get(row, *ids.at<Index>(row, i), vocabulary)[0]; };
      const float normalizer = log_sum_exp(logits, row), first = logit(0);
      for (Index i = 0; i < count; ++i) *logprobs.at<float>(row, i) = logit(i) - normalizer;
      Ints not_below{};  // a true comparison is -1
      for (Index k = 0; k < vocabulary; k += kLanes)
        not_below -= (logits.get(row, k, vocabulary) >= first) & (lane_numbers() < int(vocabulary - k));
      Index rank = 0;
      for (int lane = 0; lane < kLanes; ++lane) rank += not_below[lane];
      *ranks.at<Index>(row) = rank;
    });
  };
}

}  // namespace kiln
