// A whole layer of gated experts, with tokens grouped by expert. The contract is in kernels/experts.py.
#pragma once

#include "linear.h"
#include "rowwise.h"

namespace kiln {

inline Array bf16_matrix(Bf16* data, Index rows, Index columns) {
  return {"scratch", reinterpret_cast<char*>(data), kBf16, true, {rows, columns}, {2 * columns, 2}};
}

// One row per (token, chosen expert), sorted by expert.
struct Grouping {
  struct Row {
    Index token, expert;
  };
  std::vector<Row> rows;
  std::vector<Span> spans;
  std::vector<Index> row_of_choice;  // -1 where the expert lives on another rank

  Grouping(const Array& ids, const Array& local_ids, Index experts) {
    const Index tokens = ids.shape[0], top_k = ids.shape[1], known = local_ids ? local_ids.shape[0] : experts;
    std::vector<std::vector<Index>> choices(experts);
    for (Index choice = 0; choice < tokens * top_k; ++choice) {
      Index expert = *ids.at<int>(choice / top_k, choice % top_k);
      require(expert >= 0 && expert < known, "an expert id is out of range");
      if (local_ids) expert = *local_ids.at<int>(expert);
      require(expert < experts, "a local expert id is out of range");
      if (expert >= 0) choices[expert].push_back(choice);
    }
    row_of_choice.assign(tokens * top_k, -1);
    for (Index expert = 0; expert < experts; ++expert) {
      spans.push_back({expert, Index(rows.size()), Index(choices[expert].size())});
      for (Index choice : choices[expert]) {
        row_of_choice[choice] = rows.size();
        rows.push_back({choice / top_k, expert});
      }
    }
  }
};

inline Work bind_experts(Arguments& arguments) {
  Array out = arguments.array("out", kBf16, 2, kWrite), x = arguments.array("x", kBf16, 2);
  Array ids = arguments.array("ids", kInt32, 2), shares = arguments.array("shares", kFloat32, 2);
  Array local_ids = arguments.array("local_ids", kInt32, 1, kOptional);
  Weights gate_up(arguments), down(arguments);
  const Gate gate = read_gate(arguments);
  const Index tokens = x.shape[0], hidden = gate_up.depth(), inner = down.depth(), top_k = ids.shape[1];
  require(down.matrices() == gate_up.matrices() && down.columns == hidden && gate_up.columns == 2 * inner,
          "gate_up and down do not fit together");
  for (const Array& array : {x, out}) array.expect({tokens, hidden});
  for (const Array& array : {ids, shares}) array.expect({tokens, top_k});

  return [=] {
    static thread_local Scratch<Bf16> scratch;
    const Grouping grouping(ids, local_ids, down.matrices());
    const Index rows = grouping.rows.size();
    Bf16* memory = scratch.reserve(rows * std::max(2 * inner, hidden));

    const Activations inputs(rows, hidden, gate_up.takes_pairs(kBf16));
    const Array projected = bf16_matrix(memory, rows, 2 * inner);
    for_each_row(rows, hidden, [&](Index row) {
      const Grouping::Row source = grouping.rows[row];
      const Bf16* token = x.at<Bf16>(source.token);
      inputs.fill(row, gate_up, source.expert, [token](Index k, Index count) { return load(token + k, count); });
    });
    multiply(grouping.spans, inputs, gate_up, {}, projected);

    // Each stage has finished with its input by the time the next one takes over that memory.
    const Activations activated(rows, inner, down.takes_pairs(kBf16));
    const Array results = bf16_matrix(memory, rows, hidden);
    for_each_row(rows, 2 * inner, [&](Index row) {
      const Gated gated{gate, projected.at<Bf16>(row), inner};
      activated.fill(row, down, grouping.rows[row].expert, [gated](Index k, Index count) { return round_to_bf16(gated(k, count)); });
    });
    multiply(grouping.spans, activated, down, {}, results);

    for_each_row(tokens, top_k * hidden, [&](Index token) {
      for (Index k = 0; k < hidden; k += kLanes) {
        Floats sum{};
        for (Index i = 0; i < top_k; ++i) {
          const Index row = grouping.row_of_choice[token * top_k + i];
          if (row >= 0) sum += results.get(row, k, hidden) * *shares.at<float>(token, i);
        }
        out.put(token, k, hidden, sum);
      }
    });
  };
}

}  // namespace kiln
