// Mixtures of experts: choosing each token's experts, and running those that were chosen.
#include <numeric>

#include "activation.h"
#include "linear.h"
#include "scratch.h"
#include "graph.h"
#include "threads.h"
#include "top.h"

namespace {

void softmax(const float* logits, float* scores, int64_t n) {
  const float top = largest(logits, n);
  Vec sum{};
  for (int64_t i = 0; i < n; i += kLanes) {
    const Vec weight = pow2((load_n(logits + i, n - i, -INFINITY) - top) * kLog2E);
    sum += weight;
    store_n(scores + i, weight, n - i);
  }
  const float total = sum_lanes(sum);
  for (int64_t i = 0; i < n; ++i) scores[i] /= total;
}

void sigmoid(const float* logits, float* scores, int64_t n) { activate_row(logits, scores, n, Activation::kSigmoid, false); }

// Rules out every expert outside the `top_groups` best groups.
void keep_best_groups(float* standing, int64_t num_groups, int64_t group_size, int64_t top_groups,
                      int64_t experts_per_score) {
  thread_local Scratch scratch[2];
  float* scores = scratch[0].get<float>(num_groups);
  int32_t* best = scratch[1].get<int32_t>(std::max(top_groups, experts_per_score));
  for (int64_t group = 0; group < num_groups; ++group) {
    const float* own = standing + group * group_size;
    find_top(own, group_size, best, experts_per_score);
    scores[group] = 0;
    for (int64_t i = 0; i < std::min(experts_per_score, group_size); ++i) scores[group] += own[best[i]];
  }
  find_top(scores, num_groups, best, top_groups);
  for (int64_t group = 0; group < num_groups; ++group)
    if (!std::count(best, best + top_groups, group))
      std::fill_n(standing + group * group_size, group_size, -INFINITY);
}

// `ClampedSwiglu` in interface.py, in place. The row has n gates, and then n values that they multiply.
void clamped_swiglu(float* row, int64_t n, float alpha, float limit) {
  const auto at_most = [&](Vec v) { return v > limit ? splat(limit) : v; };
  for (int64_t i = 0; i < n; i += kLanes) {
    const Vec gate = at_most(load_n(row + i, n - i)), up = -at_most(-at_most(load_n(row + n + i, n - i)));
    store_n(row + i, gated(gate, gate * alpha) * (up + 1), n - i);
  }
}

// The tokens' choices, sorted by expert. Each that names one of ours gets a row in the products.
struct Grouping {
  std::vector<int32_t> starts;  // [expert + 1]: an expert has the rows from its entry to the next
  std::vector<int32_t> tokens;  // [row]
  std::vector<int32_t> rows;    // [choice], or -1

  Grouping(const int32_t* expert_ids, int64_t num_choices, int64_t top_k, int64_t first, int64_t num_experts)
      : starts(num_experts + 1), rows(num_choices, -1) {
    const auto is_ours = [&](int64_t i) { return expert_ids[i] >= first && expert_ids[i] < first + num_experts; };
    for (int64_t i = 0; i < num_choices; ++i)
      if (is_ours(i)) ++starts[expert_ids[i] - first];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());  // the ends, which then count down
    tokens.resize(starts.back());
    for (int64_t i = num_choices - 1; i >= 0; --i)
      if (is_ours(i)) tokens[rows[i] = --starts[expert_ids[i] - first]] = i / top_k;
  }
};

}  // namespace

// The settings are those of `Routing` in interface.py. `bias`, `positions` and `expert_scales` may be null.
EXPORT void route(const float* logits, const float* bias, const int32_t* positions, int64_t* load,
                  int32_t* expert_ids, float* weights, int64_t num_tokens, int64_t num_experts, int64_t top_k,
                  int64_t is_softmax, int64_t num_groups, int64_t top_groups, int64_t experts_per_score,
                  int64_t normalizes, double scale, const float* expert_scales) {
  parallel_rows(num_tokens, num_experts * kLanes, [&](int64_t token) {  // this is scalar work
    thread_local Scratch scratch;
    float *scores = scratch.get<float>(2 * num_experts), *standing = scores + num_experts;
    (is_softmax ? softmax : sigmoid)(logits + token * num_experts, scores, num_experts);
    for (int64_t e = 0; e < num_experts; ++e) standing[e] = scores[e] + (bias ? bias[e] : 0);
    if (top_groups < num_groups)
      keep_best_groups(standing, num_groups, num_experts / num_groups, top_groups, experts_per_score);
    int32_t* ids = expert_ids + token * top_k;
    find_top(standing, num_experts, ids, top_k);
    float sum = 0;
    for (int64_t i = 0; i < top_k; ++i) sum += scores[ids[i]];
    for (int64_t i = 0; i < top_k; ++i)
      weights[token * top_k + i] = scores[ids[i]] / (normalizes ? sum + 1e-20f : 1) * float(scale);
    for (int64_t i = 0; expert_scales && i < top_k; ++i) weights[token * top_k + i] *= expert_scales[ids[i]];
  });
  for (int64_t i = 0; i < num_tokens * top_k; ++i) load[expert_ids[i]] += !positions || positions[i / top_k] >= 0;
}
CAPTURABLE(route)

// Rows of `x` and `out` have `width` elements, and an expert's activation has `inner_width`.
// With a `limit` the activation is the clamped SwiGLU.
EXPORT void mix_experts(const float* x, const int32_t* expert_ids, const float* weights, const Matrix* gate_up,
                        const Matrix* down, float* out, int64_t num_tokens, int64_t width, int64_t inner_width,
                        int64_t top_k, int64_t first_expert, int64_t num_experts, Activation activation,
                        int64_t is_gated, double alpha, double limit, int64_t weighs_inputs) {
  const Grouping grouping(expert_ids, num_tokens * top_k, top_k, first_expert, num_experts);
  const int64_t num_rows = grouping.tokens.size(), stride = (is_gated ? 2 : 1) * inner_width;
  thread_local Scratch scratch[2];
  float *inner = scratch[0].get<float>(num_rows * stride), *results = scratch[1].get<float>(num_rows * width);
  std::vector<Job> ups, downs;
  for (int64_t e = 0; e < num_experts; ++e) {
    const int64_t row = grouping.starts[e], count = grouping.starts[e + 1] - row;
    if (count == 0) continue;
    ups.push_back({gate_up + e, x, width, &grouping.tokens[row], count, inner + row * stride, stride});
    downs.push_back({down + e, inner + row * stride, stride, nullptr, count, results + row * width, width});
  }

  multiply_each(ups);
  parallel_rows(num_tokens * top_k, inner_width, [&](int64_t choice) {
    if (grouping.rows[choice] < 0) return;
    float* row = inner + grouping.rows[choice] * stride;
    for (int64_t i = 0; weighs_inputs && i < stride; ++i) row[i] *= weights[choice];
    if (limit) clamped_swiglu(row, inner_width, alpha, limit);
    else activate_row(row, row, inner_width, activation, is_gated);
  });
  multiply_each(downs);
  parallel_rows(num_tokens, top_k * width, [&](int64_t token) {
    float* total = out + token * width;
    std::fill_n(total, width, 0.f);
    for (int64_t choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
      if (grouping.rows[choice] < 0) continue;
      const float *result = results + grouping.rows[choice] * width, weight = weighs_inputs ? 1 : weights[choice];
      for (int64_t i = 0; i < width; ++i) total[i] += result[i] * weight;
    }
  });
}
CAPTURABLE(mix_experts)
