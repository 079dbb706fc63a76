// out = x W^T + bias, with W packed as [panel][depth / pack][kPanelColumns][pack].
//
// A few rows are limited by memory, and stream the weights once. Many rows are limited by
// arithmetic, and keep a slice of the weights in the cache.
#include "tape.h"
#include "threads.h"
#include "tile.h"

namespace {

constexpr int kPanelColumns = kTileVectors * kLanes;
constexpr int64_t kDepthBlock = 2048;          // keeps a slice of a panel in the L2 cache
constexpr int64_t kRowBlock = 32 * kTileRows;  // and the rows that it multiplies
constexpr int kMostStreams = 4;                // a core reads several runs of memory faster than one
constexpr int64_t kStreamAheadBytes = 1536;    // shared out between them

template <class T>
struct Product {
  const Left<T>* x;
  int64_t x_stride;
  const T* weights;
  const float* bias;  // padded to whole panels, or null
  float* out;
  int64_t num_columns, depth;

  const T* slice(int64_t panel, int64_t k) const { return weights + (panel * depth + k) * kPanelColumns; }
};

// Where a tile is. Its panels are `panel_gap` apart, and it adds up the depths [first, last).
struct Place {
  int64_t row, panel, panel_gap, first, last;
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

// Sums rest in `out` between depth blocks, exactly. Inlined, the loop would run out of registers.
template <class T, int Rows, int Panels>
__attribute__((noinline)) void multiply_tile(const Product<T>& p, Place at, Prefetch& prefetch) {
  const int64_t stride = p.num_columns, gap = at.panel_gap * p.depth * kPanelColumns;
  const auto column_of = [&](int v) {
    return (at.panel + v / kTileVectors * at.panel_gap) * kPanelColumns + v % kTileVectors * kLanes;
  };
  float* out = p.out + at.row * stride;
  Tile<T, Rows, Panels * kTileVectors> tile;
  tile.each([&](Vec& sum, int r, int v) __attribute__((always_inline)) {
    if (at.first > 0) sum = load_n(out + r * stride + column_of(v), stride - column_of(v));
    else sum = p.bias ? load(p.bias + column_of(v)) : Vec{};
  });
  const Left<T>* x = p.x + at.row * p.x_stride;
  const T* weights = p.slice(at.panel, at.first);
  const int64_t x_stride = p.x_stride, step = prefetch.step, last = at.last;
  const char* next = prefetch.next;
  for (int64_t k = at.first; k < last; k += kPack<T>, weights += kPanelColumns * kPack<T>) {
    UNROLL for (int line = 0; line < kStepLines<T>; ++line, next += step)
      UNROLL for (int i = 0; i < Panels; ++i) __builtin_prefetch(next + i * gap * sizeof(T), 0, 2);
    tile.add(x + k, x_stride, [&](int v) {
      return weights + v / kTileVectors * gap + v % kTileVectors * kLanes * kPack<T>;
    });
  }
  prefetch.next = next;
  tile.each([&](Vec& sum, int r, int v) __attribute__((always_inline)) {
    store_n(out + r * stride + column_of(v), sum, stride - column_of(v));
  });
}

// For rows that fit in one tile. The registers that they leave go to panels that lie far apart.
template <class T>
void stream_panels(const Product<T>& p, int64_t first, int64_t last, int64_t row, int64_t last_row) {
  with_constant<kTileRows>(last_row - row, [&](auto rows) {
    constexpr int kRows = decltype(rows)::value, kStreams = std::min(kMostStreams, kTileRows / kRows);
    const auto ahead_of = [&](int64_t panel) {
      return Prefetch{reinterpret_cast<const char*>(p.slice(panel, 0)) + kStreamAheadBytes / kStreams,
                      kStepBytes<T> / kStepLines<T>};
    };
    const int64_t gap = (last - first) / kStreams;
    Prefetch prefetch = ahead_of(first);
    for (int64_t panel = first; panel < first + gap; ++panel)
      multiply_tile<T, kRows, kStreams>(p, {row, panel, gap, 0, p.depth}, prefetch);
    prefetch = ahead_of(first + gap * kStreams);
    for (int64_t panel = first + gap * kStreams; panel < last; ++panel)
      multiply_tile<T, kRows, 1>(p, {row, panel, 0, 0, p.depth}, prefetch);
  });
}

// For several tiles of rows. They share out the fetch of the slice that follows.
template <class T>
void multiply_panel(const Product<T>& p, int64_t panel, int64_t first_row, int64_t last_row) {
  const int64_t num_tiles = ceil_div(last_row - first_row, kTileRows);
  for (int64_t first = 0; first < p.depth; first += kDepthBlock) {
    const int64_t last = std::min(p.depth, first + kDepthBlock);
    Prefetch prefetch{reinterpret_cast<const char*>(p.slice(panel, last)),
                      ceil_div(kStepBytes<T> / kStepLines<T>, num_tiles)};
    for (int64_t i = 0, row = first_row; i < num_tiles; ++i) {
      const int64_t num_rows = ceil_div(last_row - row, num_tiles - i);
      with_constant<kTileRows>(num_rows, [&](auto rows) {
        multiply_tile<T, decltype(rows)::value, 1>(p, {row, panel, 0, first, last}, prefetch);
      });
      row += num_rows;
    }
  }
}

template <class T>
void multiply(const float* x, const T* weights, const float* bias, float* out, int64_t num_rows,
              int64_t num_columns, int64_t depth) {
  thread_local Scratch scratch;
  const int64_t x_stride = round_up(depth, kLanes);
  Left<T>* left = scratch.get<Left<T>>(num_rows * x_stride);
  parallel_rows(num_rows, depth,
                [&](int64_t row) { copy_left(left + row * x_stride, x + row * depth, depth); });

  const Product<T> p{left, x_stride, weights, bias, out, num_columns, round_up(depth, kPack<T>)};
  const int64_t num_panels = ceil_div(num_columns, kPanelColumns);
  const int64_t num_row_blocks = ceil_div(num_rows, kRowBlock);
  const int64_t num_runs = std::min(num_panels, num_threads() == 1 ? 1 : 4 * num_threads());
  parallel_for(num_row_blocks * num_runs, [&](int64_t task) {
    const int64_t block = task / num_runs, run = task % num_runs;
    const int64_t first_row = block * kRowBlock;
    const int64_t last_row = std::min(num_rows, first_row + kRowBlock);
    const int64_t first = run * num_panels / num_runs, last = (run + 1) * num_panels / num_runs;
    if (last_row - first_row <= kTileRows) return stream_panels(p, first, last, first_row, last_row);
    for (int64_t panel = first; panel < last; ++panel) multiply_panel(p, panel, first_row, last_row);
  });
}

}  // namespace

EXPORT int64_t panel_columns() { return kPanelColumns; }

EXPORT void linear(const float* x, const void* weights, const float* bias, float* out,
                   int64_t num_rows, int64_t num_columns, int64_t depth, Dtype dtype) {
  with_dtype(dtype, [&](auto type) {
    multiply(x, static_cast<const decltype(type)*>(weights), bias, out, num_rows, num_columns, depth);
  });
}
RECORDABLE(linear)

// Unpacks the rows of W that `token_ids` names.
EXPORT void embed(const int32_t* token_ids, const void* weights, float* out, int64_t num_rows,
                  int64_t depth, Dtype dtype) {
  with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    const auto* table = static_cast<const T*>(weights);
    parallel_rows(num_rows, depth, [&](int64_t row) {
      const int64_t panel = token_ids[row] / kPanelColumns, column = token_ids[row] % kPanelColumns;
      const T* from = table + panel * round_up(depth, kPack<T>) * kPanelColumns + column * kPack<T>;
      for (int64_t k = 0; k < depth; ++k)
        out[row * depth + k] = widen(from + (k - k % kPack<T>) * kPanelColumns, k % kPack<T>)[0];
    });
  });
}
RECORDABLE(embed)
