// Reading and masking lines of `n` logits.
#include "simd.h"
#include "threads.h"
#include "top.h"

namespace {

int32_t rank_of(const float* x, int64_t n, int32_t token_id) {
  const float own = x[token_id];
  IntVec counts{};
  for (int32_t i = 0; i < n; i += kLanes) {
    const Vec logit = load_n(x + i, n - i, -INFINITY);
    counts -= (logit > own) | ((logit == own) & (lane_ids() + i < token_id));
  }
  return 1 + sum_lanes(to_floats(counts));
}

}  // namespace

// Each line has `num_ids` token ids, and as many places in `out`.
EXPORT void log_probs(const float* logits, const int32_t* token_ids, float* out, int64_t num_rows,
                      int64_t n, int64_t num_ids) {
  parallel_for(num_rows, [&](int64_t row) {
    const float* x = logits + row * n;
    const float top = largest(x, n);
    Vec sum{};
    for (int64_t i = 0; i < n; i += kLanes)
      sum += pow2((load_n(x + i, n - i, -INFINITY) - top) * kLog2E);
    const double log_sum = std::log(double(sum_lanes(sum)));
    for (int64_t i = row * num_ids; i < (row + 1) * num_ids; ++i)
      out[i] = double(x[token_ids[i]]) - top - log_sum;
  });
}

EXPORT void rank_tokens(const float* logits, const int32_t* token_ids, int32_t* ranks,
                        int32_t* top_ids, int64_t num_rows, int64_t n, int64_t num_top) {
  parallel_for(num_rows, [&](int64_t row) {
    ranks[row] = rank_of(logits + row * n, n, token_ids[row]);
    if (num_top > 0) find_top(logits + row * n, n, top_ids + row * num_top, num_top);
  });
}

EXPORT void mask_logits(float* logits, const int32_t* lines, const uint32_t* masks,
                        int64_t num_lines, int64_t n) {
  parallel_for(num_lines, [&](int64_t index) {
    float* x = logits + lines[index] * n;
    const uint32_t* mask = masks + index * ceil_div(n, 32);
    const Words lane_bits = (Words{} + 1) << (Words)lane_ids();
    for (int64_t i = 0; i < n; i += kLanes) {
      const Words bits = lane_bits & (mask[i / 32] >> i % 32);
      store_n(x + i, bits != 0 ? load_n(x + i, n - i) : splat(-INFINITY), n - i);
    }
  });
}
