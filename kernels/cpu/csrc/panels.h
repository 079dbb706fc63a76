// The tiles of out = x W^T + bias, with W packed as [panel][depth / pack][kPanelColumns][pack].
//
// A few rows are limited by memory, and stream the weights once. Many rows are limited by
// arithmetic, and keep a slice of the weights in the cache.
#pragma once

#include "linear.h"
#include "tile.h"

constexpr int kPanelColumns = kTileVectors * kLanes;
constexpr int kMostStreams = 4;              // a core reads several runs of memory faster than one
constexpr int64_t kStreamAheadBytes = 6144;  // shared out between them
constexpr int kFewTiles = 3;                 // of rows, which memory still limits
constexpr int64_t kShortSliceBytes = 12288;  // the L1 cache keeps this, and as much that is on its way

// With a product of bytes, int8 weights go through integers.h. Without one, that would be no faster.
constexpr bool kHasByteProduct = kLanes == 16;
template <class T>
constexpr int kWeightPack = kIsQuantized<T> && kHasByteProduct ? 4 : kPack<T>;

// A tile adds up this much of the depth at once: a slice of a panel that the L2 cache keeps, or as
// many integer products as 32 bits hold. Each such piece of an integer row has its own scale.
template <class T>
constexpr int64_t kDepthBlock = kIsQuantized<T> ? 512 : 2048;
// A constant, so that one pointer reads a whole tile. The extra keeps rows in different cache sets.
template <class T>
constexpr int64_t kLeftStride = kDepthBlock<T> + 160;

// Where a tile is. Its panels are `panel_gap` apart, and it adds up the depth from `k` to `end`,
// which lies within one depth block.
struct Place {
  int64_t row, panel, panel_gap, k, end;

  INLINE int64_t column(int v) const {
    return (panel + v / kTileVectors * panel_gap) * kPanelColumns + v % kTileVectors * kLanes;
  }
};

// A matrix, and where its products go.
struct Output {
  Matrix m;
  float* out;
  int64_t out_stride;

  // Between slices, the sum of a tile's row r and vector v rests in `out`, exactly.
  INLINE Vec sum_so_far(Place at, int r, int v) const {
    const int64_t column = at.column(v);
    if (at.k > 0) return load_n(out + (at.row + r) * out_stride + column, m.num_columns - column);
    return m.bias ? load(m.bias + column) : Vec{};
  }
  INLINE void keep(Place at, int r, int v, Vec sum) const {
    store_n(out + (at.row + r) * out_stride + at.column(v), sum, m.num_columns - at.column(v));
  }
};

template <class T>
struct Product : Output {
  Left<T>* x;       // [depth block][row][kLeftStride]
  float* x_scales;  // [depth block][row]
  int64_t num_rows;
  int64_t depth;  // in whole packs

  int64_t piece(int64_t row, int64_t k) const { return k / kDepthBlock<T> * num_rows + row; }
  int64_t block_end(int64_t k) const { return std::min(depth, round_up(k + 1, kDepthBlock<T>)); }
  const T* slice(int64_t panel, int64_t k) const {
    return static_cast<const T*>(m.weights) + (panel * depth + k) * kPanelColumns;
  }
};

// Memory to ask for while a tile computes: `step` more bytes for each cache line that it reads.
struct Prefetch {
  const char* next;
  int64_t step;
};

// A tile reads this much of a panel at each step, in this many cache lines.
template <class T>
constexpr int64_t kStepBytes = kPanelColumns * kPack<T> * sizeof(T);
template <class T>
constexpr int kStepLines = ceil_div(kStepBytes<T>, 64);
template <class T>
constexpr int64_t kLineBytes = kStepBytes<T> / kStepLines<T>;

// The rows of `out` lie too far apart for the processor to foresee.
template <int Rows>
INLINE void fetch_out(const Output& p, Place at) {
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int i = 0; i < kPanelColumns; i += 16)
      __builtin_prefetch(p.out + (at.row + r) * p.out_stride + at.column(0) + i, 1);
}

// Inlined, the loop would run out of registers.
template <class T, int Rows, int Panels>
__attribute__((noinline)) void multiply_tile(const Product<T>& p, Place at, Prefetch& prefetch) {
  const int64_t gap = at.panel_gap * p.depth * kPanelColumns;
  if (Panels == 1 && at.k % kDepthBlock<T> == 0) fetch_out<Rows>(p, at);
  Tile<T, Rows, Panels * kTileVectors> tile;
  if constexpr (!kIsQuantized<T>)
    tile.each([&](Vec& sum, int r, int v) FLAT { sum = p.sum_so_far(at, r, v); });
  const int64_t piece = p.piece(at.row, at.k);
  const Left<T>*x = p.x + piece * kLeftStride<T> + at.k % kDepthBlock<T>, *end = x + at.end - at.k;
  const T* weights = p.slice(at.panel, at.k);
  const int64_t step = prefetch.step;
  const char* next = prefetch.next;
  for (; x < end; x += kPack<T>, weights += kPanelColumns * kPack<T>) {
    UNROLL for (int line = 0; line < kStepLines<T>; ++line, next += step)
      UNROLL for (int i = 0; i < Panels; ++i) __builtin_prefetch(next + i * gap * sizeof(T));
    tile.template add<kLeftStride<T>>(x, [&](int v) {
      return weights + v / kTileVectors * gap + v % kTileVectors * kLanes * kPack<T>;
    });
  }
  prefetch.next = next;
  tile.each([&](auto sum, int r, int v) FLAT {
    if constexpr (kIsQuantized<T>) {
      const Vec scale = load(p.m.scales + at.column(v)) * p.x_scales[piece + r];
      p.keep(at, r, v, mul_add(to_floats(sum), scale, p.sum_so_far(at, r, v)));
    } else {
      p.keep(at, r, v, sum);
    }
  });
}

// For rows that fit in one tile. The registers that they leave go to panels that lie far apart.
// Calls `visit(start, gap, rows, streams)` for `streams` runs of `gap` panels, from `start` on.
template <class Visit>
INLINE void each_stream(int64_t first, int64_t last, int64_t num_rows, Visit visit) {
  with_constant<kTileRows>(num_rows, [&](auto rows) {
    while (first < last)  // as many streams as fit, and then one for each panel that is left
      with_constant<std::min(kMostStreams, kTileRows / decltype(rows)::value)>(last - first, [&](auto streams) {
        const int64_t gap = (last - first) / streams;
        visit(first, gap, rows, streams);
        first += gap * streams;
      });
  });
}

template <class T>
void stream_panels(const Product<T>& p, int64_t first, int64_t last, int64_t row, int64_t last_row) {
  each_stream(first, last, last_row - row, [&](int64_t start, int64_t gap, auto rows, auto streams) {
    Prefetch prefetch{reinterpret_cast<const char*>(p.slice(start, 0)) + kStreamAheadBytes / streams, kLineBytes<T>};
    for (int64_t panel = start; panel < start + gap; ++panel)
      for (int64_t k = 0; k < p.depth; k += kDepthBlock<T>)
        multiply_tile<T, rows, streams>(p, {row, panel, gap, k, p.block_end(k)}, prefetch);
  });
}

inline int64_t count_tiles(int64_t first_row, int64_t last_row) {
  return ceil_div(last_row - first_row, kTileRows);
}

// Calls `visit(row, height)` for tiles of nearly one height, which is a compile-time constant.
template <class Visit>
INLINE void each_tile(int64_t row, int64_t last_row, Visit visit) {
  for (int64_t left = count_tiles(row, last_row); left > 0; --left) {
    const int64_t num_rows = ceil_div(last_row - row, left);
    with_constant<kTileRows>(num_rows, [&](auto rows) { visit(row, rows); });
    row += num_rows;
  }
}

// For several tiles of rows. They share out the fetch of the slice that follows. A few tiles take short
// slices, so that memory is still read as one steady stream.
template <class T>
void multiply_panel(const Product<T>& p, int64_t panel, int64_t first_row, int64_t last_row) {
  const int64_t num_tiles = count_tiles(first_row, last_row);
  const bool is_short = num_tiles <= kFewTiles && !kIsQuantized<T>;  // an integer sum is rounded as it rests
  const int64_t length = is_short ? kShortSliceBytes / (kPanelColumns * sizeof(T)) : p.block_end(0);
  for (int64_t k = 0, end; k < p.depth; k = end) {
    end = std::min(k + length, p.block_end(k));
    Prefetch prefetch{reinterpret_cast<const char*>(p.slice(panel, k + length)), ceil_div(kLineBytes<T>, num_tiles)};
    each_tile(first_row, last_row, [&](int64_t row, auto rows) {
      multiply_tile<T, rows, 1>(p, {row, panel, 0, k, end}, prefetch);
    });
  }
}

// FP8 weights are expanded to float32, or to bfloat16 if that is the model's and is faster.
template <class T>
constexpr bool kTakesGroups = std::is_same_v<T, float> || (std::is_same_v<T, BFloat16> && kHasDotProduct<T>);

// For such weights, in the panels from `first` to `last`. It is in fp8.cpp.
template <class T>
void multiply_grouped(const Product<T>& p, int64_t first, int64_t last, int64_t first_row, int64_t last_row);
