// out = x W^T + bias, with W packed as [panel][depth / pack][kPanelColumns][pack].
//
// A panel is read front to back, so a decode step streams the weights at memory speed.
#include "threads.h"
#include "tile.h"

namespace {

constexpr int kPanelVectors = 4;
constexpr int kPanelColumns = kPanelVectors * kLanes;
constexpr int64_t kDepthBlock = 2048;        // keeps a slice of a panel in the L2 cache
constexpr int64_t kRowBlock = 32 * kTileRows;  // and the rows that it multiplies
constexpr int64_t kStreamAheadBytes = 2048;

template <class T>
struct Product {
  const Left<T>* x;
  int64_t x_stride;
  const T* weights;
  const float* bias;  // padded to whole panels, or null
  float* out;
  int64_t num_columns, depth;
};

// Memory to ask for while a tile computes: four addresses `step` bytes apart, at each step.
struct Prefetch {
  const char* next;
  int64_t step;
};

// Adds the depths [first, last) to one tile. Sums rest in `out` between depth blocks, exactly.
template <class T, int Rows, int Vectors>
void multiply_tile(const Product<T>& p, int64_t row, int64_t column, const T* weights,
                   int64_t first, int64_t last, Prefetch& prefetch) {
  float* out = p.out + row * p.num_columns + column;
  const int64_t stride = p.num_columns, width = p.num_columns - column;
  Tile<T, Rows, Vectors> tile;
  tile.each([&](Vec& sum, int r, int v) __attribute__((always_inline)) {
    if (first > 0) sum = load_n(out + r * stride + v * kLanes, width - v * kLanes);
    else sum = p.bias ? load(p.bias + column + v * kLanes) : Vec{};
  });
  const Left<T>* x = p.x + row * p.x_stride;
  const int64_t x_stride = p.x_stride, step = prefetch.step;
  const char* next = prefetch.next;
  for (int64_t k = first; k < last; k += kPack<T>, weights += kPanelColumns * kPack<T>) {
    UNROLL for (int v = 0; v < Vectors; ++v, next += step) __builtin_prefetch(next, 0, 2);
    tile.add(x + k, x_stride, [&](int v) { return weights + v * kLanes * kPack<T>; });
  }
  prefetch.next = next;
  tile.each([&](Vec& sum, int r, int v) __attribute__((always_inline)) {
    store_n(out + r * stride + v * kLanes, sum, width - v * kLanes);
  });
}

template <class T>
void multiply_panel(const Product<T>& p, int64_t panel, int64_t first_row, int64_t last_row) {
  const int64_t num_tiles = ceil_div(last_row - first_row, kTileRows);
  for (int64_t first = 0; first < p.depth; first += kDepthBlock) {
    const int64_t last = std::min(p.depth, first + kDepthBlock);
    const T* weights = p.weights + (panel * p.depth + first) * kPanelColumns;
    // One tile reads just ahead of itself. Several share out the fetch of the following slice.
    const int64_t ahead_bytes =
        num_tiles == 1 ? kStreamAheadBytes : (last - first) * kPanelColumns * sizeof(T);
    Prefetch prefetch{reinterpret_cast<const char*>(weights) + ahead_bytes,
                      ceil_div(kLanes * kPack<T> * sizeof(T), num_tiles)};
    for (int64_t i = 0, row = first_row; i < num_tiles; ++i) {
      const int64_t num_rows = ceil_div(last_row - row, num_tiles - i);
      with_constant<kTileRows>(num_rows, [&](auto rows) {
        constexpr int kRows = decltype(rows)::value;
        constexpr int kVectors = kRows <= 2 ? kPanelVectors : kTileVectors;
        for (int offset = 0; offset < kPanelColumns; offset += kVectors * kLanes)
          multiply_tile<T, kRows, kVectors>(p, row, panel * kPanelColumns + offset,
                                            weights + offset * kPack<T>, first, last, prefetch);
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
    const int64_t first_row = std::min(num_rows, block * kRowBlock);
    const int64_t last_row = std::min(num_rows, first_row + kRowBlock);
    for (int64_t i = run * num_panels / num_runs; i < (run + 1) * num_panels / num_runs; ++i)
      multiply_panel(p, i, first_row, last_row);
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
