// Latent attention: all heads attend over one stored vector for each token, as its key and its value.
//
// Latents are token-major, which neither product reads well. So a segment is first copied into the
// packed layout, once for all the heads, and is then attended to like any other.
#include "segment.h"
#include "graph.h"
#include "threads.h"

namespace {

// What latents of type T are copied as. Float16 would be widened at every use anyway.
template <class T>
using Packed = std::conditional_t<std::is_same_v<T, BFloat16>, T, float>;

template <int First, int... Lane>
INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, IntVec{(First + Lane / 2 + Lane % 2 * kLanes)...});
#endif
}

INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vec mixed[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], lanes);
      mixed[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], lanes);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

// Copies the `count` latents from position `first` on. They are at most a vector's lanes.
template <class T>
void repack(const T* latents, const T* next, const HeadCache<Packed<T>>& to, int64_t first, int64_t count,
            int64_t size, int64_t rank) {
  for (int64_t j = 0; j < count; j += kPack<T>) {
    float* values = reinterpret_cast<float*>(to.value(first + j));
    for (int64_t d = 0; d < rank; d += kLanes) {
      const T* from = latents + j * size + d;
      if constexpr (kPack<T> == 2) {  // an unwritten half may be NaN, which a weight of 0 would not cancel
        const Words odd = j + 1 < count ? (Words)load(from + size) : Words{};
        store_n(values + d, (Vec)(load_half_words(from) | odd), rank - d);
      } else {
        store_n(values + d, widen(from, 0), rank - d);
      }
    }
  }
  float* keys = reinterpret_cast<float*>(to.key(first));
  for (int64_t step = 0, end = size / kPack<T>; step < end; step += kLanes) {
    Vec rows[kLanes];
    UNROLL for (int j = 0; j < kLanes; ++j) {
      const int64_t at = j * size + step * kPack<T>;
      __builtin_prefetch(next + (step * kPack<T> + j * kPack<T>) * kLanes, 0, 2);
      if constexpr (kPack<T> == 2) rows[j] = load_as<Vec>(latents + at);
      else rows[j] = widen(latents + at, 0);
    }
    transpose(rows);
    UNROLL for (int i = 0; i < kLanes; ++i)
      if (step + i < end) store(keys + (step + i) * kSmallestBlock, rows[i]);
  }
}

struct Inputs {
  const float *absorbed, *queries;  // [token][head][rank], and [token][head][query_size]
  float* out;
  const PagedBatch& b;
  int64_t layer, num_heads, rank, query_size;
  float scale;
  const int32_t* ring;  // a block table in which every segment has the same blocks
};

// The segment at `start` of a task's sequence, as a packed cache in this thread's memory.
template <class T>
HeadCache<Packed<T>> packed_segment(const Inputs& in, const Task& task, int64_t start, int64_t num_keys) {
  thread_local Scratch scratch;
  PagedBatch own = in.b;
  own.pool = scratch.get<Packed<T>>(2 * (kSegment * own.head_size + kLanes));  // reads pass the end
  own.num_layers = 1, own.kv_factor = 2, own.tokens_per_block = kSmallestBlock;
  own.block_tables = in.ring, own.table_stride = 0;
  const HeadCache<Packed<T>> packed(own, 0, 0, task.first_token);
  const HeadCache<T> stored(in.b, in.layer, 0, task.first_token);
  for (int64_t first = start; first < std::min(num_keys, start + kSegment); first += kLanes) {
    const T* next = stored.latent(std::min(first + kLanes, num_keys - 1));
    const int64_t count = std::min<int64_t>(kLanes, num_keys - first);
    repack(stored.latent(first), next, packed, first, count, own.head_size, in.rank);
  }
  return packed;
}

// The threads take a segment each, and then fold their results in order, as one thread would have.
template <class T>
void share_segments(const Inputs& in, const Task& task, Queries<Packed<T>>& queries) {
  const int64_t num_rows = queries.num_rows, num_keys = queries.most_keys(), most = 4 * num_threads();
  thread_local Scratch scratch[2];
  Softmax* statistics = scratch[0].get<Softmax>(most * num_rows);
  float* outs = scratch[1].get<float>(most * num_rows * queries.out_stride);
  for (int64_t first = 0; first < num_keys; first += most * kSegment) {
    const int64_t count = std::min(most, ceil_div(num_keys - first, kSegment));
    parallel_for(count, [&](int64_t i) {
      const int64_t start = first + i * kSegment;
      const auto cache = packed_segment<T>(in, task, start, num_keys);
      for (int64_t row = queries.first_to_reach(start); row < num_rows; row += kTileRows) {
        const TileOfRows tile{row, std::min<int64_t>(kTileRows, num_rows - row), start, false};
        const int64_t at = i * num_rows + row;
        attend_tile(cache, queries, tile, statistics + at, outs + at * queries.out_stride);
      }
    });
    parallel_rows(num_rows, count * in.rank, [&](int64_t row) {
      for (int64_t i = 0; i < count && first + i * kSegment < queries.num_keys[row]; ++i)
        queries.fold(row, statistics[i * num_rows + row], outs + (i * num_rows + row) * queries.out_stride);
    });
  }
}

template <class T>
void attend(const Inputs& in, const Task& task, bool has_all_threads) {
  const int64_t size = in.b.head_size, tail = size - in.rank;
  const int64_t first_head = task.first_token * in.num_heads, num_rows = task.num_tokens * in.num_heads;
  Queries<Packed<T>> queries(num_rows, size, in.rank, {in.scale, 0, Window{}});
  thread_local Scratch scratch;
  float* query = scratch.get<float>(size);
  for (int64_t row = 0, head = first_head; row < num_rows; ++row, ++head) {
    std::copy_n(in.absorbed + head * in.rank, in.rank, query);
    std::copy_n(in.queries + (head + 1) * in.query_size - tail, tail, query + in.rank);
    queries.set(row, query, in.b.positions[head / in.num_heads]);
  }
  if (has_all_threads)
    share_segments<T>(in, task, queries);
  else
    for (int64_t start = 0; start < queries.most_keys(); start += kSegment)
      fold_segment(packed_segment<T>(in, task, start, queries.most_keys()), queries, start, num_rows);
  for (int64_t row = 0; row < num_rows; ++row) queries.finish(row, in.out + (first_head + row) * in.rank);
}

}  // namespace

EXPORT void latent_attention(const float* absorbed, const float* queries, float* out, const PagedBatch* batch,
                             int64_t layer, int64_t num_heads, int64_t rank, int64_t query_size, double scale) {
  const std::vector<Task> tasks = plan_tasks(*batch, num_heads);
  int64_t most_segments = 0, num_rounds = 0;  // a round has a segment for each thread
  for (const Task& task : tasks) {
    const int64_t num_segments = ceil_div(batch->positions[task.first_token + task.num_tokens - 1] + 1, kSegment);
    most_segments = std::max(most_segments, num_segments);
    num_rounds += ceil_div(num_segments, num_threads());
  }
  std::vector<int32_t> ring(most_segments * kSegment / kSmallestBlock);
  for (size_t i = 0; i < ring.size(); ++i) ring[i] = i % (kSegment / kSmallestBlock);

  const Inputs in{absorbed, queries, out, *batch, layer, num_heads, rank, query_size, float(scale), ring.data()};
  with_dtype(batch->dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (!kIsQuantized<T>) {
      if (num_rounds < most_segments)  // with a thread for each task, all would wait for the longest
        for (const Task& task : tasks) attend<T>(in, task, true);
      else
        parallel_for(tasks.size(), [&](int64_t i) { attend<T>(in, tasks[i], false); });
    }
  });
}
CAPTURABLE(latent_attention)
