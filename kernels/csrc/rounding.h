// FP8 rounding and the maxabs observer. The contracts are in kernels/fp8.py and kernels/maxabs.py.
#pragma once

#include "arguments.h"
#include "threads.h"

namespace kiln {

inline Work bind_to_fp8(Arguments& arguments) {
  Array out = arguments.array("out", kFp8, 2, kWrite), x = arguments.array("x", kReal, 2);
  Array scales = arguments.array("scale", kFloat32, 1);
  const float limit = arguments.limit(false);
  const Index rows = x.shape[0], columns = x.shape[1];
  out.expect({rows, columns});
  if (scales.shape[0] != 1) scales.expect({rows});
  return [=] {
    for_each_row(rows, columns, [&](Index row) {
      const float inverse = 1 / *scales.at<float>(scales.shape[0] == 1 ? 0 : row);
      for (Index k = 0; k < columns; k += kLanes)
        store(out.at<Fp8>(row) + k, round_to_fp8(x.get(row, k, columns) * inverse, limit), columns - k);
    });
  };
}

inline Work bind_through_fp8(Arguments& arguments) {
  Array out = arguments.array("out", kReal, 2, kWrite), x = arguments.array("x", kReal, 2);
  const float fixed = arguments.number("scale"), limit = arguments.limit(false);
  const Index rows = x.shape[0], columns = x.shape[1];
  out.expect({rows, columns});
  return [=] {
    for_each_row(rows, columns, [&](Index row) {
      const Array from = x, to = out;
      Floats peak{};
      for (Index k = 0; !fixed && k < columns; k += kLanes) peak = larger(peak, magnitude(from.get(row, k, columns)));
      const float scale = fixed ? fixed : (max_of(peak) + 1e-8f) / limit, inverse = 1 / scale;
      for_each_vector(columns, [&](Index k, Index count) {
        to.put(row, k, k + count, round_to_fp8(from.get(row, k, k + count) * inverse, limit) * scale);
      });
    });
  };
}

inline Work bind_column_maxabs(Arguments& arguments) {
  Array out = arguments.array("out", kFloat32, 1, kWrite), x = arguments.array("x", kReal, 2);
  const Index rows = x.shape[0], columns = x.shape[1];
  out.expect({columns});
  return [=] {
    const Index width = std::clamp<Index>(round_up(ceil_div(columns, Pool::threads), 64), 64, 2048);
    parallel_for(ceil_div(columns, width), [&](Index task) {
      const Index first = task * width, end = std::min(columns, first + width);
      Floats peaks[2048 / kLanes] = {};
      for (Index row = 0; row < rows; ++row)
        for (Index k = first, i = 0; k < end; k += kLanes, ++i) peaks[i] = larger_magnitude(peaks[i], x.get(row, k, end));
      std::memcpy(out.at<float>(first), peaks, (end - first) * sizeof(float));
    });
  };
}

}  // namespace kiln
