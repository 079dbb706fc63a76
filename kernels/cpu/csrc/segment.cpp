// Attention of one tile of queries over one segment of keys: scores, softmax, and the mix of values.
#include "segment.h"

namespace {

// The keys of a segment that a window hides from a row, counted from the segment's start.
struct Hole {
  int64_t begin = 0, end = 0;

  Hole(const Window& window, int64_t num_keys, int64_t start) {
    const int64_t first = std::max<int64_t>(window.num_sinks - start, 0);
    const int64_t last = std::min(window.hidden_end(num_keys) - start, kSegment);
    if (first < last) begin = first, end = last;
  }
};

// A short tile is made wider, to keep enough sums in flight.
template <int Rows>
constexpr int kVectors = Rows <= 3 ? 4 : kTileVectors;

// A cold tile asks for the values and the next keys while it reads the keys, and for the next segment's
// keys while it reads the values.
//
// A window may hide some of the segment from some of the rows, but not all of it from any. A hidden key
// weighs 0, which changes no sum. The first row's hole lies within every other's and may hold NaN, which a
// weight of 0 would not cancel, so its values stay out of the product.
//
// Only the two products are compiled for each height of tile. They are most of the build's time.
template <class T>
class Segment {
 public:
  Segment(const HeadCache<T>& cache, const Queries<T>& queries, TileOfRows tile)
      : cache_(cache), queries_(queries), first_row_(tile.first_row), start_(tile.start),
        shared_hole_(hole(0)), has_holes_(hole(tile.num_rows - 1).end > 0),
        count_(visible(tile.num_rows - 1)) {}

  void attend(int64_t num_rows, bool is_cold, Softmax* statistics, float* outs) {
    const auto with_shape = [&](auto body) {
      if (num_rows == kTileRows && !is_cold) return body(std::integral_constant<int, kTileRows>{}, std::false_type{});
      with_constant<kTileRows>(num_rows, [&](auto rows) { body(rows, std::true_type{}); });
    };
    with_shape([&](auto rows, auto cold) {
      constexpr int kWidth = kVectors<rows> * kLanes;
      for (int64_t j = 0; j < count_; j += kWidth)
        if (j < shared_hole_.begin || j + kWidth > shared_hole_.end) score<rows, cold>(j);
    });
    for (int r = 0; r < num_rows; ++r) statistics[r] = weigh(r);
    find_runs(shared_hole_);
    with_shape([&](auto rows, auto cold) {
      constexpr int kWidth = kVectors<rows> * kLanes;
      int64_t d = 0;
      for (; d + kWidth <= queries_.out_size; d += kWidth) mix<rows, kVectors<rows>, cold>(d, outs);
      for (; d < queries_.out_size; d += kLanes) mix<rows, 1, cold>(d, outs);
    });
  }

 private:
  static constexpr int64_t kVectorSize = kLanes * kPack<T>;

  // Values that are neighbours in memory, and the keys that they belong to.
  struct Run {
    const T* values;
    int64_t begin, end;
    int64_t to_later_keys;  // from the values, to a segment further on
  };

  Hole hole(int r) const { return {queries_.scoring.window, queries_.num_past[first_row_ + r], start_}; }

  // A row sees no key from this one on.
  int64_t visible(int r) const {
    if (shared_hole_.end == kSegment) return shared_hole_.begin;
    return std::min(queries_.num_keys[first_row_ + r] - start_, kSegment);
  }

  // Lists the values on both sides of a hole, in order.
  void find_runs(Hole hole) {
    const int64_t before = hole.begin / kPack<T> * kPack<T>, after = round_up(hole.end, kPack<T>);
    add_runs(0, before);
    if (before < hole.begin) add_half_pair(before, 0);
    if (hole.end < after) add_half_pair(after - 2, 1);
    add_runs(after, count_);
  }

  void add_runs(int64_t begin, int64_t end) {
    const int64_t block_mask = cache_.key_stride() / kPack<T> - 1;
    for (int64_t j = begin; j < end; j = (j | block_mask) + 1) {
      const T* values = cache_.value(start_ + j);
      const int64_t later = start_ + j + kSegment;
      const int64_t gap = later < queries_.most_keys() ? cache_.value(later) - values - cache_.half_size() : 0;
      runs_[num_runs_++] = {values, j, std::min(end, (j | block_mask) + 1), gap};
    }
  }

  // The edge of a hole can split a pair. This copies its visible half, with zeros for the other.
  void add_half_pair(int64_t j, int part) {
    thread_local Scratch copies[2];
    const int64_t length = 2 * (round_up(queries_.size, kLanes) + 1);  // `widen` reads past the end
    const T* pair = cache_.value(start_ + j);
    T* copy = copies[part].template get<T>(length);
    std::fill_n(copy, length, T{});
    for (int64_t d = 0; d < queries_.size; ++d) copy[2 * d + part] = pair[2 * d + part];
    runs_[num_runs_++] = {copy, j, j + 2, 0};
  }

  static INLINE void fetch(const T* vector, int v) {
    if (v * kVectorSize * sizeof(T) % 64 == 0) __builtin_prefetch(vector, 0, 3);
  }

  // scores[r][j...] = query r . key (start + j...), for one tile of keys.
  template <int Rows, bool IsCold>
  __attribute__((noinline)) void score(int64_t j) {
    const int64_t last_vector = (queries_.most_keys() - 1) / kLanes * kLanes;
    const auto position = [&](int v) {  // past the end there may be no block
      return std::min(start_ + j + v * kLanes, last_vector);
    };
    const T* keys[kVectors<Rows>];
    UNROLL for (int v = 0; v < kVectors<Rows>; ++v) keys[v] = cache_.key(position(v));
    const int64_t to_values = cache_.half_size(), key_stride = cache_.key_stride();
    const int64_t to_next = cache_.key(position(kVectors<Rows>)) - keys[0];
    const Left<T>* query = queries_.values + first_row_ * kPack<T>;
    const int64_t query_stride = queries_.stride * kPack<T>, end = queries_.size / kPack<T> * key_stride;
    Tile<T, Rows, kVectors<Rows>> tile;
    for (int64_t at = 0; at < end; at += key_stride, query += query_stride) {
      if constexpr (IsCold)
        UNROLL for (int v = 0; v < kVectors<Rows>; ++v) {
          fetch(keys[v] + at + to_values, v);
          fetch(keys[v] + at + to_next, v);
        }
      tile.template add<kPack<T>>(query, [&](int v) { return keys[v] + at; });
    }
    tile.each([&](auto& sum, int r, int v) FLAT {
      float* to = scores_[r] + j + v * kLanes;
      if constexpr (kIsQuantized<T>)
        store(to, to_floats(sum) * load(cache_.key_scale(position(v))) * queries_.scales[first_row_ + r]);
      else
        store(to, sum);
    });
  }

  // Turns the scores that a row sees into weights, and gives the rest of the tile's no weight.
  INLINE Softmax weigh(int r) {
    const int64_t num_seen = visible(r), end = round_up(num_seen, kLanes);
    float* scores = scores_[r];
    Left<T>* weights = weights_[r];
    const float cap = queries_.scoring.soft_cap, scale = (cap ? cap : queries_.scoring.scale) * kLog2E;
    if (cap) {
      const float factor = queries_.scoring.scale / cap;
      for (int64_t j = 0; j < end; j += kLanes) store(scores + j, tanh(load(scores + j) * factor));
    }
    if (const float* bias = queries_.scoring.bias) {
      bias += queries_.scoring.bias_starts[first_row_ + r] + start_;
      const float factor = 1 / queries_.scoring.scale;
      for (int64_t j = 0; j < end; j += kLanes) store(scores + j, load(scores + j) + load(bias + j) * factor);
    }
    if (has_holes_) std::fill(scores + hole(r).begin, scores + hole(r).end, -INFINITY);
    if (num_seen < end) {
      float* last = scores + end - kLanes;
      store(last, lane_ids() < int32_t(num_seen % kLanes) ? load(last) : splat(-INFINITY));
    }
    Vec largest[2] = {splat(-INFINITY), load(scores + end - kLanes)}, sum{};
    for (int64_t j = 0; j + kLanes < end; j += 2 * kLanes)
      UNROLL for (int v = 0; v < 2; ++v) largest[v] = max(largest[v], load(scores + j + v * kLanes));
    const float top = max_lanes(max(largest[0], largest[1])) * scale;
    for (int64_t j = 0; j < end; j += kLanes) {
      const Vec weight = pow2(mul_add(load(scores + j), splat(scale), splat(-top)));
      sum += weight;
      if constexpr (kIsQuantized<T>)  // an unwritten scale may be NaN
        store(scores + j, weight > 0 ? weight * load(cache_.value_scale(start_ + j)) : Vec{});
      else
        store_left(weights + j, weight);
    }
    if constexpr (kIsQuantized<T>)
      weight_scales_[r] = copy_left(weights, scores, end);
    for (int64_t j = end; j < count_; j += kLanes) store_left(weights + j, Vec{});
    return {top, sum_lanes(sum)};
  }

  // outs[r][d...] = sum over j of weights[r][j] * value (start + j), for one tile of d.
  template <int Rows, int Vectors, bool IsCold>
  __attribute__((noinline)) void mix(int64_t d, float* outs) {
    const int64_t step = queries_.size * kPack<T>, out_stride = queries_.out_stride;
    Tile<T, Rows, Vectors> tile;
    for (const Run* run = runs_; run < runs_ + num_runs_; ++run) {
      const T* values = run->values + d * kPack<T>;
      const Left<T>*weights = weights_[0] + run->begin, *end = weights_[0] + run->end;
      for (; weights < end; weights += kPack<T>, values += step) {
        if constexpr (IsCold)
          UNROLL for (int v = 0; v < Vectors; ++v) fetch(values + v * kVectorSize + run->to_later_keys, v);
        tile.template add<kSegment>(weights, [&](int v) { return values + v * kVectorSize; });
      }
    }
    tile.each([&](auto& sum, int r, int v) FLAT {
      float* to = outs + r * out_stride + d + v * kLanes;
      if constexpr (kIsQuantized<T>) store(to, to_floats(sum) * weight_scales_[r]);
      else store(to, sum);
    });
  }

  alignas(64) float scores_[kTileRows][kSegment];
  alignas(64) Left<T> weights_[kTileRows][kSegment];
  float weight_scales_[kTileRows];
  const HeadCache<T> cache_;
  const Queries<T> queries_;
  const int64_t first_row_, start_;
  const Hole shared_hole_;
  const bool has_holes_;
  const int64_t count_;
  Run runs_[kSegment / kSmallestBlock + 3];  // a hole can cut one block into four
  int num_runs_ = 0;
};

}  // namespace

template <class T>
void attend_tile(const HeadCache<T>& cache, const Queries<T>& queries, TileOfRows tile,
                 Softmax* statistics, float* outs) {
  Segment<T>(cache, queries, tile).attend(tile.num_rows, tile.is_cold, statistics, outs);
}

#define COMPILE_FOR(T) \
  template void attend_tile(const HeadCache<T>&, const Queries<T>&, TileOfRows, Softmax*, float*)
COMPILE_FOR(float);
COMPILE_FOR(BFloat16);
COMPILE_FOR(Float16);
COMPILE_FOR(int8_t);
