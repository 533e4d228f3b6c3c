// The operators between a layer's products. The contracts are in kernels/rowwise.py.
#pragma once

#include "arguments.h"
#include "threads.h"

namespace kiln {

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
      Floats squares{};
      for (Index k = 0; k < width; k += kLanes) {
        Floats value = x.get(row, k, width);
        if (residual) total.put(row, k, width, value = round_to_bf16(value + residual.get(row, k, width)));
        squares += value * value;
      }
      const float inverse = 1 / std::sqrt(sum_of(squares) / width + epsilon);
      const Array& source = residual ? total : x;
      for (Index k = 0; k < width; k += kLanes)
        out.put(row, k, width, source.get(row, k, width) * inverse * (weight.get(0, k, width) + offset));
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

// activation(gate) * up from column k of a row that holds `width` gates, then as many ups.
inline Floats gated(Gate gate, const Array& x, Index row, Index k, Index width) {
  Floats g = x.get(row, k, width), open;
  if (gate == Gate::kSilu) {
    open = sigmoid(g);
  } else if (gate == Gate::kGeluTanh) {
    open = sigmoid(1.59576912f * (g + 0.044715f * g * g * g));  // (1 + tanh(u)) / 2 = sigmoid(2u)
  } else {
    open = g * -0.70710678f;
    for (int i = 0; i < kLanes; ++i) open[i] = 0.5f * std::erfc(open[i]);
  }
  return g * open * x.get(row, width + k, 2 * width);
}

inline Work bind_gated_activation(Arguments& arguments) {
  Array out = arguments.array("out", kBf16, 2, kWrite), x = arguments.array("x", kBf16, 2);
  const Gate gate = read_gate(arguments);
  const Index rows = out.shape[0], width = out.shape[1];
  x.expect({rows, 2 * width});
  return [=] {
    for_each_row(rows, 2 * width, [&](Index row) {
      for (Index k = 0; k < width; k += kLanes) out.put(row, k, width, gated(gate, x, row, k, width));
    });
  };
}

}  // namespace kiln
