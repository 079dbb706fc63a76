#include "integers.h"

namespace {

// Further than for plain weights: busy unpacking, the processor looks less far ahead by itself.
constexpr int64_t kAheadBytes = 8192;

// Inlined, the loop would run out of registers.
template <class Format, int Rows, int Panels>
__attribute__((noinline)) void multiply_tile(const IntegerProduct<Format>& p, Place at, Prefetch& prefetch) {
  constexpr bool kIsInt4 = std::is_same_v<Format, Int4>;
  constexpr int kVectors = Panels * kTileVectors, kMost = kIsInt4 ? 15 : 255;
  const int64_t panel_bytes = Format::panel_lines(p.m.depth) * kWordLineBytes, gap = at.panel_gap * panel_bytes;
  const int64_t step = prefetch.step, stride = p.num_groups;
  const char *line = static_cast<const char*>(p.m.weights) + at.panel * panel_bytes, *next = prefetch.next;
  const auto words = [&](int v) FLAT {
    return load_as<IntVec>(line + v / kTileVectors * gap + v % kTileVectors * sizeof(IntVec));
  };
  const auto next_line = [&]() FLAT {
    line += kWordLineBytes;
    UNROLL for (int n = 0; n < kCacheLines; ++n, next += step)
      UNROLL for (int i = 0; i < Panels; ++i) __builtin_prefetch(next + i * gap);
  };
  if constexpr (Panels == 1) fetch_out<Rows>(p, at);

  Vec totals[Rows][kVectors] = {};
  const InputGroup<Format>* x = p.x + at.row * stride;
  for (int64_t left = p.m.depth; left > 0; left -= Format::kGroup, ++x) {
    Tile<int8_t, Rows, kVectors> tile;
    // An int8 weight is made unsigned by adding 128, so its sums start that much lower.
    if constexpr (!kIsInt4) tile.each([&](IntVec& sum, int r, int) FLAT { sum += int32_t(-128 * x[r * stride].sum); });
    const int64_t count = kIsInt4 ? Format::kGroup : std::min<int64_t>(Format::kGroup, left);
    NO_UNROLL for (int64_t k = 0; k < count; k += Format::kPerWord) {
      repeat<Format::kPerWord / 4>([&](auto half) FLAT {
        tile.add_products(
            [&](int r) FLAT { return Inputs{IntVec{} + load_as<int32_t>(x[r * stride].values + k + 4 * half)}; },
            [&](int v) FLAT {
              return Weights<kMost>{kIsInt4 ? words(v) >> 4 * half & 0x0f0f0f0f : words(v) ^ int32_t(0x80808080)};
            });
      });
      next_line();
    }
    repeat<kVectors>([&](auto v) FLAT {
      const Words both = kIsInt4 ? (Words)words(v) : Words{};
      repeat<Rows>([&](auto r) FLAT {
        Vec sum = to_floats(kSumsInPairs<kMost> ? add_pairs(tile.sums[r][v]) : tile.sums[r][v]);
        Vec scale = splat(x[r * stride].scale);
        if constexpr (kIsInt4) {
          sum = mul_add((Vec)(both & 0xffff0000u), splat(-x[r * stride].sum), sum);
          scale *= (Vec)(both << 16);
        }
        totals[r][v] = mul_add(sum, scale, totals[r][v]);
      });
    });
    if constexpr (kIsInt4) next_line();
  }
  prefetch.next = next;

  NO_UNROLL for (int r = 0; r < Rows; ++r)
    for (int v = 0; v < kVectors; ++v) {
      const int64_t column = at.column(v);
      const Vec total = kIsInt4 ? totals[r][v] : totals[r][v] * load(p.m.scales + column);
      store_n(p.out + (at.row + r) * p.out_stride + column, p.m.bias ? total + load(p.m.bias + column) : total,
              p.m.num_columns - column);
    }
}

}  // namespace

template <class Format>
void IntegerProduct<Format>::prepare(int64_t row, const float* inputs) const {
  InputGroup<Format>* group = x + row * num_groups;
  for (int64_t k = 0; k < m.depth; k += Format::kGroup, ++group) {
    const auto [scale, sum] = round_to_bytes(inputs + k, m.depth - k, group->values);
    group->scale = scale, group->sum = sum;
  }
}

template <class Format>
void IntegerProduct<Format>::multiply(int64_t first, int64_t last, int64_t first_row, int64_t last_row) const {
  const auto start_of = [&](int64_t panel) {
    return static_cast<const char*>(m.weights) + panel * Format::panel_lines(m.depth) * kWordLineBytes;
  };
  if (last_row - first_row <= kTileRows)
    return each_stream(first, last, last_row - first_row, [&](int64_t start, int64_t gap, auto rows, auto streams) {
      Prefetch prefetch{start_of(start) + kAheadBytes / streams, kCacheLineBytes};
      for (int64_t panel = start; panel < start + gap; ++panel)
        multiply_tile<Format, rows, streams>(*this, {first_row, panel, gap, 0}, prefetch);
    });
  for (int64_t panel = first; panel < last; ++panel) {
    Prefetch prefetch{start_of(panel + 1), ceil_div(kCacheLineBytes, count_tiles(first_row, last_row))};
    each_tile(first_row, last_row, [&](int64_t row, auto rows) {
      multiply_tile<Format, rows, 1>(*this, {row, panel, 0, 0}, prefetch);
    });
  }
}

template struct IntegerProduct<Int4>;
#if defined(__AVX512BF16__)
template struct IntegerProduct<Int8>;
#endif
