// Products with FP8 weights, whose scales change from one group of the depth to the next.
//
// A tile adds up one group with the unscaled weights, and then adds that sum times the scale to its
// total. A few rows expand the weights in registers, and many rows expand them once, into the cache.
// The expansion is exact, so the bits are the same.
#include "fp8.h"

namespace {

// Further than for plain weights: busy expanding, the processor looks less far ahead by itself.
constexpr int64_t kAheadBytes = 6144;

// The format of a slice that has been expanded already.
template <class T>
struct Expanded {
  static constexpr int kBytes = 2 * kPanelColumns * sizeof(T);
};

INLINE const uint8_t* bytes_at(const Matrix& m, int64_t panel, int64_t k) {
  return static_cast<const uint8_t*>(m.weights) + (panel * ceil_div(m.depth, 2) + k / 2) * Fp8::kBytes;
}

// Calls `visit(at, count)` for each group's part of the depth block at `k`. That has `count` pairs of
// steps, and the panel's scales for it are at `at`.
template <class T, class Visit>
INLINE void each_group(const Matrix& m, int64_t panel, int64_t k, Visit visit) {
  const int64_t end = std::min(m.depth, k + kDepthBlock<T>), first = panel * ceil_div(m.depth, m.group_size);
  for (int64_t group = k / m.group_size; k < end; k = ++group * m.group_size)
    visit((first + group) * kPanelColumns, ceil_div(std::min(end, (group + 1) * m.group_size) - k, 2));
}

INLINE void fetch_later_group(const Matrix& m, int64_t at) {
  UNROLL for (int i = 0; i < kPanelColumns; i += 16) __builtin_prefetch(m.scales + at + 2 * kPanelColumns + i);
}

// As `multiply_tile`. `Format` is `Fp8` or `Expanded`.
template <class Format, class T, int Rows, int Panels>
__attribute__((noinline)) void multiply_groups(const Product<T>& p, const uint8_t* bytes, Place at,
                                               Prefetch& prefetch) {
  constexpr bool kIsExpanded = std::is_same_v<Format, Expanded<T>>;
  constexpr int kVectors = Panels * kTileVectors, kLines = kIsExpanded ? 1 : ceil_div(Format::kBytes, 64);
  const int64_t gap = at.panel_gap * p.depth / 2 * Format::kBytes;
  const int64_t scale_gap = at.panel_gap * ceil_div(p.m.depth, p.m.group_size) * kPanelColumns;
  if constexpr (kIsExpanded) fetch_out<Rows>(p, at);
  Vec totals[Rows][kVectors];
  NO_UNROLL for (int r = 0; r < Rows; ++r)
    for (int v = 0; v < kVectors; ++v) totals[r][v] = p.sum_so_far(at, r, v);

  const Left<T>* x = p.x + p.piece(at.row, at.k) * kLeftStride<T>;
  const char* next = prefetch.next;
  const int64_t step = prefetch.step;
  each_group<T>(p.m, at.panel, at.k, [&](int64_t group_at, int64_t count) FLAT {
    repeat<Panels>([&](auto i) FLAT { fetch_later_group(p.m, group_at + i * scale_gap); });
    Tile<T, Rows, kVectors> tile;
    for (const Left<T>* end = x + 2 * count; x < end; x += 2, bytes += Format::kBytes) {
      UNROLL for (int line = 0; line < kLines; ++line, next += step)
        UNROLL for (int i = 0; i < Panels; ++i) __builtin_prefetch(next + i * gap, 0, 2);
      alignas(64) T own[Panels * 2 * kPanelColumns];
      const T* steps = kIsExpanded ? reinterpret_cast<const T*>(bytes) : own;
      if constexpr (!kIsExpanded)
        repeat<Panels>([&](auto i) FLAT { Fp8::expand(bytes + i * gap, own + i * 2 * kPanelColumns); });
      repeat<2 / kPack<T>>([&](auto i) FLAT {
        tile.template add<kLeftStride<T>>(x + i, [&](int v) FLAT {
          return steps + (v / kTileVectors * 2 + i) * kPanelColumns + v % kTileVectors * kLanes * kPack<T>;
        });
      });
    }
    tile.each([&](Vec sum, int r, int v) FLAT {
      const Vec scale = load(p.m.scales + group_at + v / kTileVectors * scale_gap + v % kTileVectors * kLanes);
      totals[r][v] = mul_add(sum, scale * Fp8::kShrinkage, totals[r][v]);
    });
  });
  prefetch.next = next;
  NO_UNROLL for (int r = 0; r < Rows; ++r)
    for (int v = 0; v < kVectors; ++v) p.keep(at, r, v, totals[r][v]);
}

// As `stream_panels`.
template <class T, int Rows, int Panels>
void stream_groups(const Product<T>& p, int64_t first, int64_t last, int64_t row) {
  const int64_t gap = (last - first) / Panels;
  const char* start = reinterpret_cast<const char*>(bytes_at(p.m, first, 0));
  Prefetch prefetch{start + kAheadBytes / Panels, std::min(Fp8::kBytes, 64)};
  for (int64_t panel = first; panel < first + gap; ++panel)
    for (int64_t k = 0; k < p.depth; k += kDepthBlock<T>)
      multiply_groups<Fp8, T, Rows, Panels>(p, bytes_at(p.m, panel, k), {row, panel, gap, k}, prefetch);
  if constexpr (Panels > 1) stream_groups<T, Rows, 1>(p, first + gap * Panels, last, row);
}

template <class T>
void expand_slice(const Matrix& m, int64_t panel, int64_t k, T* to, Prefetch& prefetch) {
  const uint8_t* bytes = bytes_at(m, panel, k);
  Prefetch own = prefetch;
  each_group<T>(m, panel, k, [&](int64_t group_at, int64_t count) FLAT {
    fetch_later_group(m, group_at);
    for (; count > 0; --count, bytes += Fp8::kBytes, to += 2 * kPanelColumns, own.next += own.step) {
      __builtin_prefetch(own.next, 0, 2);
      Fp8::expand(bytes, to);
    }
  });
  prefetch = own;
}

}  // namespace

template <class T>
void multiply_grouped(const Product<T>& p, int64_t first, int64_t last, int64_t first_row, int64_t last_row) {
  if (last_row - first_row <= kTileRows)
    return with_constant<kTileRows>(last_row - first_row, [&](auto rows) {
      constexpr int kPanels = rows * kTileVectors < 4 ? 2 : 1;  // for enough sums in flight
      stream_groups<T, rows, kPanels>(p, first, last, first_row);
    });
  thread_local Scratch scratch;
  T* slice = scratch.get<T>(kDepthBlock<T> * kPanelColumns);
  for (int64_t panel = first; panel < last; ++panel)
    for (int64_t k = 0; k < p.depth; k += kDepthBlock<T>) {
      const uint8_t* next = bytes_at(p.m, panel, std::min(p.depth, k + kDepthBlock<T>));
      const int64_t num_passes = 1 + count_tiles(first_row, last_row);  // they share out the fetch
      Prefetch prefetch{reinterpret_cast<const char*>(next), ceil_div(Fp8::kBytes, num_passes)};
      expand_slice(p.m, panel, k, slice, prefetch);
      each_tile(first_row, last_row, [&](int64_t row, auto rows) {
        multiply_groups<Expanded<T>, T, rows, 1>(p, reinterpret_cast<const uint8_t*>(slice), {row, panel, 0, k},
                                                 prefetch);
      });
    }
}

template void multiply_grouped(const Product<float>&, int64_t, int64_t, int64_t, int64_t);
#if defined(__AVX512BF16__)
template void multiply_grouped(const Product<BFloat16>&, int64_t, int64_t, int64_t, int64_t);
#endif
