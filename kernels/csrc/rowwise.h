// The operators between a layer's products. The contracts are in kernels/rowwise.py.
#pragma once

#include "arguments.h"
#include "threads.h"

namespace kiln {

// With a `residual`, the norm is of x + residual, and `total` takes that sum.
[[gnu::flatten]] inline void normalize(Bf16* out, Bf16* total, const Bf16* x, const Bf16* residual, const Array weight,
                                       float epsilon, float offset) {
  const Index width = weight.shape[0];
  if (residual) {
    for_each_vector(width, [&](Index k, Index count) { store(total + k, load(x + k, count) + load(residual + k, count), count); });
    x = total;
  }
  Floats squares{};
  for_each_vector(width, [&](Index k, Index count) { squares += load(x + k, count) * load(x + k, count); });
  const float inverse = 1 / std::sqrt(sum_of(squares) / width + epsilon);
  for_each_vector(width, [&](Index k, Index count) {
    store(out + k, load(x + k, count) * inverse * (weight.get(0, k, k + count) + offset), count);
  });
}

inline Work bind_rms_norm(Arguments& arguments) {
  Array out = arguments.array("out", kBf16, 2, kWrite), total = arguments.array("total", kBf16, 2, kWrite | kOptional);
  Array x = arguments.array("x", kBf16, 2), residual = arguments.array("residual", kBf16, 2, kOptional);
  Array weight = arguments.array("weight", kReal, 1);
  const float epsilon = arguments.number("epsilon"), offset = arguments.number("offset");
  const Index rows = x.shape[0], width = x.shape[1];
  require(bool(total) == bool(residual), "total and residual go together");
  for (const Array& array : {out, total, residual}) array.expect({rows, width});
  weight.expect({width});
  return [=] {
    for_each_row(rows, width, [&](Index row) {
      normalize(out.at<Bf16>(row), total.at<Bf16>(row), x.at<Bf16>(row), residual ? residual.at<Bf16>(row) : nullptr,
                weight, epsilon, offset);
    });
  };
}

inline Work bind_rotate(Arguments& arguments) {
  Array x = arguments.array("x", kBf16, 3, kWrite), positions = arguments.array("positions", kInt64, 1);
  Array table = arguments.array("table", kReal, 2);
  const Index tokens = x.shape[0], heads = x.shape[1], half = table.shape[1] / 2;
  positions.expect({tokens});
  require(table.shape[1] % 2 == 0 && table.shape[1] <= x.shape[2], "table must be of even width, at most a head's");
  return [=] {
    const Index* position = positions.at<Index>();
    for (Index t = 0; t < tokens; ++t) require(position[t] >= 0 && position[t] < table.shape[0], "a position is outside the table");
    for_each_row(tokens, heads * x.shape[2], [&](Index t) {
      for (Index k = 0; k < half; k += kLanes) {
        const Floats cosine = table.get(position[t], k, half), sine = table.get(position[t], half + k, 2 * half);
        for (Index head = 0; head < heads; ++head) {
          Bf16 *first = x.at<Bf16>(t, head) + k, *second = first + half;
          const Floats a = load(first, half - k), b = load(second, half - k);
          store(first, a * cosine - b * sine, half - k);
          store(second, b * cosine + a * sine, half - k);
        }
      }
    });
  };
}

enum class Gate { kSilu, kGeluTanh, kGelu };

inline Gate read_gate(Arguments& arguments) {
  Index gate = arguments.count("activation");
  require(gate <= Index(Gate::kGelu), "unknown activation");
  return Gate(gate);
}

// activation(gate) * up, from a row that holds `width` gates, then as many ups.
struct Gated {
  Gate gate;
  const Bf16* row;
  Index width;

  Floats operator()(Index k, Index count) const {
    Floats g = load(row + k, count), open;
    if (gate == Gate::kGelu) {
      open = g * -0.70710678f;
      for (int i = 0; i < kLanes; ++i) open[i] = 0.5f * std::erfc(open[i]);
    } else {
      // (1 + tanh(u)) / 2 = sigmoid(2u)
      open = sigmoid(gate == Gate::kSilu ? g : 1.59576912f * (g + 0.044715f * g * g * g));
    }
    return g * open * load(row + width + k, count);
  }
};

inline Work bind_gated_activation(Arguments& arguments) {
  Array out = arguments.array("out", kBf16, 2, kWrite), x = arguments.array("x", kBf16, 2);
  const Gate gate = read_gate(arguments);
  const Index rows = out.shape[0], width = out.shape[1];
  x.expect({rows, 2 * width});
  return [=] {
    for_each_row(rows, 2 * width, [&](Index row) {
      const Gated gated{gate, x.at<Bf16>(row), width};
      Bf16* const to = out.at<Bf16>(row);
      for_each_vector(width, [&](Index k, Index count) { store(to + k, gated(k, count), count); });
    });
  };
}

}  // namespace kiln
