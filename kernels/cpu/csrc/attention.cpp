// Causal attention over the paged KV pool, for prefill chunks and decode alike.
//
// A window leaves the segments where they are, and a query skips those of which it sees nothing.
#include "segment.h"
#include "graph.h"
#include "threads.h"

namespace {

// A row of `qkv` has `stride` heads, the queries first.
template <class T>
void attend(const float* qkv, int64_t stride, float* out, const PagedBatch& b, int64_t layer,
            int64_t num_heads, const Scoring& scoring, const Task& task, const float* sink_logits = nullptr) {
  const Window& window = scoring.window;
  const int64_t size = b.head_size, group = num_heads / b.num_kv_heads, num_rows = task.num_tokens * group;
  const HeadCache<T> cache(b, layer, task.kv_head, task.first_token);
  const auto token_of = [&](int64_t row) { return task.first_token + row / group; };
  const auto head_of = [&](int64_t row) { return task.kv_head * group + row % group; };

  Queries<T> queries(num_rows, size, size, scoring);
  for (int64_t row = 0; row < num_rows; ++row) {
    const int64_t head = token_of(row) * stride + head_of(row);
    queries.set(row, qkv + head * size, b.positions[token_of(row)]);
    if (b.last_keys) queries.num_keys[row] = b.last_keys[token_of(row)] + 1;
    // A sink is a first key, whose value is 0.
    if (sink_logits) queries.totals[row] = {sink_logits[head_of(row)] * kLog2E, 1};
  }
  const int64_t* num_past = queries.num_past;
  for (int64_t start = 0; start < queries.most_keys(); start += kSegment) {
    int64_t end_row = num_rows;
    if (start >= window.num_sinks) {
      start = std::max(start, window.hidden_end(num_past[0]) / kSegment * kSegment);
      const auto reaches = [&](int64_t n) { return window.hidden_end(n) < start + kSegment; };
      end_row = std::partition_point(num_past, num_past + num_rows, reaches) - num_past;
    }
    fold_segment(cache, queries, start, end_row);
  }
  for (int64_t row = 0; row < num_rows; ++row)
    queries.finish(row, out + (token_of(row) * num_heads + head_of(row)) * size);
}

}  // namespace

EXPORT void paged_attention(const float* qkv, float* out, const PagedBatch* batch, int64_t layer,
                            int64_t num_heads, double scale, double soft_cap, const float* sink_logits) {
  const std::vector<Task> tasks = plan_tasks(*batch, num_heads);
  const Scoring scoring{float(scale), float(soft_cap), batch->window};
  with_dtype(batch->dtype, [&](auto type) {
    parallel_for(tasks.size(), [&](int64_t i) {
      const int64_t stride = num_heads + 2 * batch->num_kv_heads;
      attend<decltype(type)>(qkv, stride, out, *batch, layer, num_heads, scoring, tasks[i], sink_logits);
    });
  });
}
CAPTURABLE(paged_attention)

// To the rest of the code, a span is a window that hides all before its first key.
EXPORT void span_attention(const float* queries, float* out, const int32_t* firsts, const int32_t* lasts,
                           const float* bias, const int32_t* bias_starts, const PagedBatch* batch,
                           int64_t layer, int64_t stride, int64_t bias_stride, double scale) {
  PagedBatch b = *batch;
  b.positions = lasts;
  const std::vector<Task> tasks = plan_tasks(b, b.num_kv_heads);
  with_dtype(b.dtype, [&](auto type) {
    parallel_for(tasks.size(), [&](int64_t i) {
      const Task& task = tasks[i];
      Scoring scoring{float(scale), 0, {0, 0, firsts[task.first_token]}};
      if (bias) {
        scoring.bias = bias + task.kv_head * bias_stride;
        scoring.bias_starts = bias_starts + task.first_token;
      }
      attend<decltype(type)>(queries, stride, out, b, layer, b.num_kv_heads, scoring, task);
    });
  });
}
CAPTURABLE(span_attention)
