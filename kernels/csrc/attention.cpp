// Causal attention over the paged KV pool, for prefill chunks and decode alike.
//
// Each segment of kSegment keys, at absolute positions, gives a query its own max, sum and
// output, and segments fold left to right. So a query's bits depend on nothing but its keys and
// values: not on the chunk it came in, the block size or the number of threads.
#include "paged_kv.h"
#include "tape.h"
#include "threads.h"
#include "tile.h"

namespace {

constexpr int64_t kSegment = 256;
constexpr int64_t kRowsPerTask = 16 * kTileRows;  // queries that reuse a segment while it is cached

// Softmax statistics, in powers of two: the weights are 2^(score - max) and add up to `sum`.
struct Softmax {
  float max, sum;
};

// Some tokens of one sequence, and the query heads that share one KV head.
struct Task {
  int64_t first_token, num_tokens, kv_head;
};

// scores[r][j] = query r . key (start + j), for j below `count` and up to whole tiles.
template <class T, int Rows>
void score(const HeadCache<T>& cache, const Left<T>* queries, int64_t query_stride, int64_t size,
           int64_t start, int64_t count, float* scores) {
  const int64_t key_stride = cache.key_stride();
  for (int64_t j = 0; j < count; j += kTileVectors * kLanes) {
    const T* keys[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v)  // past the end there may be no block
      keys[v] = cache.key(start + (j + v * kLanes < count ? j + v * kLanes : j));
    Tile<T, Rows, kTileVectors> tile;
    tile.clear();
    for (int64_t d = 0, at = 0; d < size; d += kPack<T>, at += key_stride)
      tile.add(queries + d, query_stride, [&](int v) { return keys[v] + at; });
    tile.each([&](Vec& sum, int r, int v) { store(scores + r * kSegment + j + v * kLanes, sum); });
  }
}

// Turns a row's first `visible` scores into weights, and gives the rest of `count` no weight.
template <class L>
Softmax weigh(float* scores, int64_t visible, int64_t count, float scale, L* weights) {
  const int64_t end = round_up(visible, kLanes);
  if (visible < end) {
    float* last = scores + end - kLanes;
    store(last, lane_ids() < int32_t(visible % kLanes) ? load(last) : splat(-INFINITY));
  }
  Vec largest = splat(-INFINITY), sum{};
  for (int64_t j = 0; j < end; j += kLanes) largest = max(largest, load(scores + j));
  const float top = max_lanes(largest) * scale;
  for (int64_t j = 0; j < end; j += kLanes) {
    const Vec weight = pow2(mul_add(load(scores + j), splat(scale), splat(-top)));
    sum += weight;
    store_left(weights + j, weight);
  }
  for (int64_t j = end; j < count; j += kLanes) store_left(weights + j, Vec{});
  return {top, sum_lanes(sum)};
}

// out[r][d...] = sum over j of weights[r][j] * value (start + j), for one tile of d.
template <class T, int Rows, int Vectors>
void mix(const HeadCache<T>& cache, const Left<T>* weights, int64_t size, int64_t run_length,
         int64_t start, int64_t count, int64_t d, float* out, int64_t out_stride) {
  Tile<T, Rows, Vectors> tile;
  tile.clear();
  for (int64_t j = 0; j < count;) {
    const T* values = cache.value(start + j) + d * kPack<T>;
    const int64_t run_end = std::min(count, j + run_length);
    for (; j < run_end; j += kPack<T>, values += size * kPack<T>)
      tile.add(weights + j, kSegment, [&](int v) { return values + v * kLanes * kPack<T>; });
  }
  tile.each([&](Vec& sum, int r, int v) { store(out + r * out_stride + d + v * kLanes, sum); });
}

// Folds a segment's statistics and output into a row's running ones.
void fold(Softmax& total, float* total_out, Softmax segment, const float* out, int64_t size) {
  const float smaller = pow2(splat(-std::fabs(total.max - segment.max)))[0];
  const bool rises = segment.max > total.max;
  const float keep = rises ? smaller : 1, add = rises ? 1 : smaller;
  total = {std::max(total.max, segment.max), total.sum * keep + segment.sum * add};
  for (int64_t d = 0; d < size; d += kLanes)
    store(total_out + d, mul_add(load(total_out + d), splat(keep), load(out + d) * add));
}

template <class T>
void attend(const float* qkv, float* out, const PagedBatch& b, int64_t layer, int64_t num_heads,
            float scale, const Task& task) {
  const int64_t size = b.head_size, padded = round_up(size, kLanes);
  const int64_t group = num_heads / b.num_kv_heads, num_rows = task.num_tokens * group;
  const int64_t run_length = std::min(b.tokens_per_block, kSegment);
  const HeadCache<T> cache(b, layer, task.kv_head, task.first_token);
  const auto token_of = [&](int64_t row) { return task.first_token + row / group; };
  const auto head_of = [&](int64_t row) { return task.kv_head * group + row % group; };

  thread_local Scratch scratch[4];
  auto* queries = scratch[0].get<Left<T>>(num_rows * padded);
  auto* totals = scratch[1].get<Softmax>(num_rows);
  auto* num_keys = scratch[2].get<int64_t>(num_rows);
  float* total_outs = scratch[3].get<float>((num_rows + kTileRows) * padded);
  float* segment_outs = total_outs + num_rows * padded;
  alignas(64) float scores[kTileRows * kSegment];
  alignas(64) Left<T> weights[kTileRows * kSegment];

  std::fill_n(total_outs, num_rows * padded, 0.f);
  for (int64_t row = 0; row < num_rows; ++row) {
    const int64_t head = token_of(row) * (num_heads + 2 * b.num_kv_heads) + head_of(row);
    copy_left(queries + row * padded, qkv + head * size, size);
    totals[row] = {-INFINITY, 0};
    num_keys[row] = b.positions[token_of(row)] + 1;
  }

  for (int64_t start = 0; start < num_keys[num_rows - 1]; start += kSegment) {
    const auto visible = [&](int64_t row) { return std::min(num_keys[row] - start, kSegment); };
    int64_t row = 0;
    while (visible(row) <= 0) ++row;
    for (; row < num_rows; row += kTileRows) {
      with_constant<kTileRows>(num_rows - row, [&](auto rows) {
        constexpr int kRows = decltype(rows)::value;
        const int64_t count = visible(row + kRows - 1);
        score<T, kRows>(cache, queries + row * padded, padded, size, start, count, scores);
        Softmax segments[kRows];
        for (int r = 0; r < kRows; ++r)
          segments[r] = weigh(scores + r * kSegment, visible(row + r), count, scale * kLog2E,
                              weights + r * kSegment);
        int64_t d = 0;
        for (; d + kTileVectors * kLanes <= padded; d += kTileVectors * kLanes)
          mix<T, kRows, kTileVectors>(cache, weights, size, run_length, start, count, d,
                                      segment_outs, padded);
        for (; d < padded; d += kLanes)
          mix<T, kRows, 1>(cache, weights, size, run_length, start, count, d, segment_outs, padded);
        for (int r = 0; r < kRows; ++r)
          fold(totals[row + r], total_outs + (row + r) * padded, segments[r],
               segment_outs + r * padded, padded);
      });
    }
  }

  for (int64_t row = 0; row < num_rows; ++row) {
    float* to = out + (token_of(row) * num_heads + head_of(row)) * size;
    const float sum = num_keys[row] > 0 ? totals[row].sum : 1;  // padding sees no key
    for (int64_t d = 0; d < size; d += kLanes)
      store_n(to + d, load(total_outs + row * padded + d) / sum, size - d);
  }
}

}  // namespace

EXPORT void paged_attention(const float* qkv, float* out, const PagedBatch* batch, int64_t layer,
                            int64_t num_heads, double scale) {
  const PagedBatch& b = *batch;
  const int64_t step = std::max<int64_t>(1, kRowsPerTask * b.num_kv_heads / num_heads);
  std::vector<Task> tasks;
  for (int64_t s = 0; s < b.num_sequences; ++s)
    for (int64_t head = 0; head < b.num_kv_heads; ++head)
      // A chunk's last tokens see the most keys. Starting there leaves short tasks for the end.
      for (int64_t end = b.query_starts[s + 1]; end > b.query_starts[s]; end -= step) {
        const int64_t first = std::max<int64_t>(b.query_starts[s], end - step);
        tasks.push_back({first, end - first, head});
      }
  with_dtype(b.dtype, [&](auto type) {
    parallel_for(tasks.size(), [&](int64_t i) {
      attend<decltype(type)>(qkv, out, b, layer, num_heads, scale, tasks[i]);
    });
  });
}
RECORDABLE(paged_attention)
