// An activation that is read in place, as some columns of a wider one.
#pragma once

#include "simd.h"

// A view of [token, head, size], with torch's strides.
struct Heads {
  const float* data;
  int64_t token_stride, head_stride;

  const float* at(int64_t token, int64_t head) const { return data + token * token_stride + head * head_stride; }
};

INLINE float sum_of_squares(const float* x, int64_t n) {
  Vec squares{};
  for (int64_t i = 0; i < n; i += kLanes) {
    const Vec v = load_n(x + i, n - i);
    squares = mul_add(v, v, squares);
  }
  return sum_lanes(squares);
}
