// The activation of one row, in a dense MLP or in an expert.
#pragma once

#include "simd.h"

enum class Activation : int64_t { kSilu, kGeluTanh, kGelu, kRelu, kRelu2, kSigmoid, kIdentity };  // as in interface.py

// v times the normal distribution's share below v, by Abramowitz and Stegun's 7.1.26 (off by 1e-7 at most).
INLINE Vec gelu(Vec v) {
  const Vec z = max(v, -v) * .70710678f, t = 1 / (1 + .3275911f * z);
  Vec series = splat(1.061405429f);
  UNROLL for (float c : {-1.453152027f, 1.421413741f, -.284496736f, .254829592f, 0.f})
    series = mul_add(series, t, splat(c));
  const Vec tail = .5f * series * pow2(z * z * -kLog2E);
  return v * (v < 0 ? tail : 1 - tail);
}

INLINE Vec activated(Vec v, Activation activation) {
  constexpr float kGeluSlope = 1.5957691216f;  // 2 sqrt(2 / pi), as (1 + tanh y) / 2 is the sigmoid of 2y
  if (activation == Activation::kSilu) return gated(v, v);
  if (activation == Activation::kGeluTanh) return gated(v, kGeluSlope * (v + .044715f * v * v * v));
  if (activation == Activation::kIdentity) return v;
  if (activation == Activation::kSigmoid) return gated(splat(1), v);
  if (activation == Activation::kRelu2) return max(v, Vec{}) * max(v, Vec{});
  return activation == Activation::kGelu ? gelu(v) : max(v, Vec{});
}

// If it is gated, `x` has n more values, which multiply the results. `out` may be `x`.
inline void activate_row(const float* x, float* out, int64_t n, Activation activation, bool is_gated) {
  for (int64_t i = 0; i < n; i += kLanes) {
    const Vec y = activated(load_n(x + i, n - i), activation);
    store_n(out + i, is_gated ? y * load_n(x + n + i, n - i) : y, n - i);
  }
}
