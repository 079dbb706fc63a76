// What both kinds of attention are made of: rows of queries, and their results over segments of keys.
//
// Each segment of kSegment keys, at absolute positions, gives a query its own max, sum and
// output, and segments fold left to right. So a query's bits depend on nothing but its keys and
// values: not on the chunk it came in, the block size or the number of threads.
#pragma once

#include "paged_kv.h"
#include "tile.h"

constexpr int64_t kSegment = 256;
constexpr int64_t kSmallestBlock = 16;            // in tokens, as core/config/engine.py demands
constexpr int64_t kRowsPerTask = 16 * kTileRows;  // queries that reuse a segment while it is cached

// Softmax statistics, in powers of two: the weights are 2^(score - max) and add up to `sum`.
struct Softmax {
  float max, sum;
};

struct Scoring {
  float scale, soft_cap;  // a cap of 0 is none
  Window window;
  const float* bias = nullptr;  // one head's, as `KeySpans` has it
  const int32_t* bias_starts = nullptr;  // [row]
};

// Rows of queries, and what each has gathered so far. A thread may own one of these at a time.
template <class T>
struct Queries {
  const int64_t num_rows, size;
  const int64_t out_size, out_stride;  // an output mixes only the first elements of the values
  const int64_t stride;                // in rows. An odd one keeps a tile in different cache sets.
  const Scoring scoring;
  Left<T>* values;  // [size / pack][stride][pack], so that one pointer reads a tile of rows
  float* scales;
  int64_t* num_keys;  // that each row sees. It never falls from one row to the next.
  int64_t* num_past;  // likewise, but only up to its own, which a window counts back from
  Softmax* totals;
  float* outs;

  Queries(int64_t num_rows, int64_t size, int64_t out_size, Scoring scoring)
      : num_rows(num_rows), size(size), out_size(out_size), out_stride(round_up(out_size, kLanes)),
        stride(num_rows | 1), scoring(scoring) {
    thread_local Scratch scratch[6];
    values = scratch[0].get<Left<T>>((stride + 1) * round_up(size, kLanes));
    scales = scratch[1].get<float>(num_rows);
    num_keys = scratch[2].get<int64_t>(num_rows);
    num_past = scratch[5].get<int64_t>(num_rows);
    totals = scratch[3].get<Softmax>(num_rows);
    outs = scratch[4].get<float>(num_rows * out_stride);
    std::fill_n(outs, num_rows * out_stride, 0.f);
  }

  void set(int64_t row, const float* query, int64_t position) {
    Left<T>* converted = values + stride * round_up(size, kLanes);
    scales[row] = copy_left(converted, query, size);
    for (int64_t d = 0; d < size; d += kPack<T>)
      std::memcpy(values + d * stride + row * kPack<T>, converted + d, kPack<T> * sizeof *converted);
    totals[row] = {-INFINITY, 0};
    num_keys[row] = num_past[row] = position + 1;
  }

  int64_t most_keys() const { return num_keys[num_rows - 1]; }
  int64_t first_to_reach(int64_t key) const {
    return std::upper_bound(num_keys, num_keys + num_rows, key) - num_keys;
  }

  // Folds a segment's statistics and output into a row's running ones.
  void fold(int64_t row, Softmax segment, const float* out) {
    Softmax& total = totals[row];
    const float smaller = pow2(splat(-std::fabs(total.max - segment.max)))[0];
    const bool rises = segment.max > total.max;
    const float keep = rises ? smaller : 1, add = rises ? 1 : smaller;
    total = {std::max(total.max, segment.max), total.sum * keep + segment.sum * add};
    float* to = outs + row * out_stride;
    for (int64_t d = 0, end = out_stride; d < end; d += kLanes)
      store(to + d, mul_add(load(to + d), splat(keep), load(out + d) * add));
  }

  void finish(int64_t row, float* to) const {
    const float sum = num_keys[row] > 0 ? totals[row].sum : 1;  // padding sees no key
    for (int64_t d = 0; d < out_size; d += kLanes)
      store_n(to + d, load(outs + row * out_stride + d) / sum, out_size - d);
  }
};

// Up to kTileRows rows, each of which sees some of the segment at `start`.
struct TileOfRows {
  int64_t first_row, num_rows, start;
  bool is_cold;  // no tile has read this segment yet
};

// Gives each row of the tile its statistics, and its output, which are `out_stride` apart.
template <class T>
void attend_tile(const HeadCache<T>& cache, const Queries<T>& queries, TileOfRows tile,
                 Softmax* statistics, float* outs);

// Folds the segment at `start` into the rows before `end_row` that reach it.
template <class T>
void fold_segment(const HeadCache<T>& cache, Queries<T>& queries, int64_t start, int64_t end_row) {
  thread_local Scratch scratch;
  float* outs = scratch.get<float>(kTileRows * queries.out_stride);
  const int64_t first_row = queries.first_to_reach(start);
  for (int64_t row = first_row; row < end_row; row += kTileRows) {
    const int64_t num_rows = std::min<int64_t>(kTileRows, end_row - row);
    Softmax statistics[kTileRows];
    attend_tile(cache, queries, {row, num_rows, start, row == first_row}, statistics, outs);
    for (int r = 0; r < num_rows; ++r) queries.fold(row + r, statistics[r], outs + r * queries.out_stride);
  }
}

// Some tokens of one sequence, and the query heads that share one KV head.
struct Task {
  int64_t first_token, num_tokens, kv_head;
};

inline std::vector<Task> plan_tasks(const PagedBatch& b, int64_t num_heads) {
  const int64_t step = std::max<int64_t>(1, kRowsPerTask * b.num_kv_heads / num_heads);
  std::vector<Task> tasks;
  for (int64_t s = 0; s < b.num_sequences; ++s)
    for (int64_t head = 0; head < b.num_kv_heads; ++head)
      // A chunk's last tokens see the most keys. Starting there leaves short tasks for the end.
      for (int64_t end = b.query_starts[s + 1]; end > b.query_starts[s]; end -= step) {
        const int64_t first = std::max<int64_t>(b.query_starts[s], end - step);
        tasks.push_back({first, end - first, head});
      }
  return tasks;
}
