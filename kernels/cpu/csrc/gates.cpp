// Multiplying by the activation of a gate, with or without a norm.
#include "activation.h"
#include "heads.h"
#include "graph.h"
#include "threads.h"

// With no gates it copies. A `gate_stride` of 0 gives a whole head one gate.
EXPORT void gate_heads(const float* x, int64_t x_token_stride, int64_t x_head_stride, const float* gates,
                       int64_t gate_token_stride, int64_t gate_head_stride, int64_t gate_stride,
                       Activation activation, float* out, int64_t out_stride, int64_t num_tokens,
                       int64_t num_heads, int64_t n) {
  const Heads inputs{x, x_token_stride, x_head_stride}, all_gates{gates, gate_token_stride, gate_head_stride};
  parallel_rows(num_tokens, num_heads * n, [&](int64_t token) {
    for (int64_t head = 0; head < num_heads; ++head) {
      const float *from = inputs.at(token, head), *gate = all_gates.at(token, head);
      float* to = out + token * out_stride + head * n;
      for (int64_t i = 0; i < n; i += kLanes) {
        Vec y = load_n(from + i, n - i);
        if (gates) y *= activated(gate_stride ? load_n(gate + i, n - i) : splat(*gate), activation);
        store_n(to + i, y, n - i);
      }
    }
  });
}
CAPTURABLE(gate_heads)

// Each run of n elements has its own norm, and a head has whole runs. The weight repeats along a row.
EXPORT void gated_norm(const float* x, const float* gates, int64_t token_stride, int64_t head_stride, float* out,
                       int64_t num_tokens, int64_t num_heads, int64_t head_size, const float* weight,
                       int64_t weight_size, int64_t n, double eps, Activation activation, int64_t gates_first) {
  const Heads all_gates{gates, token_stride, head_stride};
  const int64_t width = num_heads * head_size;
  parallel_rows(num_tokens, width, [&](int64_t token) {
    for (int64_t first = 0; first < width; first += n) {
      const float *from = x + token * width + first, *own_weight = weight + first % weight_size;
      const float* gate = all_gates.at(token, first / head_size) + first % head_size;
      float* to = out + token * width + first;
      for (int64_t i = 0; i < n; i += kLanes)
        store_n(to + i, load_n(from + i, n - i) * activated(load_n(gate + i, n - i), activation), n - i);
      const float scale = 1 / std::sqrt(sum_of_squares(gates_first ? to : from, n) / n + float(eps));
      for (int64_t i = 0; i < n; i += kLanes)
        store_n(to + i, load_n(to + i, n - i) * scale * load_n(own_weight + i, n - i), n - i);
    }
  });
}
CAPTURABLE(gated_norm)
