#include "integers.h"

namespace {

// Further than for plain weights: busy unpacking, the processor looks less far ahead by itself.
constexpr int64_t kAheadBytes = 8192;
constexpr int kCacheLines = ceil_div(kWordLineBytes, 64);

// Each lane has four bytes. Inputs are signed, and weights are not.
struct Inputs { IntVec lanes; };
struct Weights { IntVec lanes; };

// Adds each lane's dot product to `sum`, which `whole_sum` reads.
INLINE IntVec mul_add(Inputs x, Weights w, IntVec sum) {
#if defined(__AVX512BF16__)
  return (IntVec)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w.lanes, (__m512i)x.lanes);
#elif defined(__AVX2__)
  // A lane keeps two sums of 16 bits. Each gets 16 products of at most 15 x 127.
  return (IntVec)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)w.lanes, (__m256i)x.lanes));
#else
  typedef int16_t Pairs __attribute__((vector_size(kLanes * 4)));
  const Pairs inputs = (Pairs)x.lanes, weights = (Pairs)w.lanes;
  return (IntVec)((Pairs)sum + (inputs << 8 >> 8) * (weights & 15) + (inputs >> 8) * (weights >> 8));
#endif
}

INLINE Vec whole_sum(IntVec sum) {
  return to_floats(kHasByteProduct ? sum : ::mul_add(sum, IntVec{} + 0x10001, IntVec{}));
}

// Inlined, the loop would run out of registers.
template <class Format, int Rows, int Panels>
__attribute__((noinline)) void multiply_tile(const IntegerProduct<Format>& p, Place at, Prefetch& prefetch) {
  constexpr bool kIsInt4 = std::is_same_v<Format, Int4>;
  constexpr int kVectors = Panels * kTileVectors;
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
              return Weights{kIsInt4 ? words(v) >> 4 * half & 0x0f0f0f0f : words(v) ^ int32_t(0x80808080)};
            });
      });
      next_line();
    }
    repeat<kVectors>([&](auto v) FLAT {
      const Words both = kIsInt4 ? (Words)words(v) : Words{};
      repeat<Rows>([&](auto r) FLAT {
        Vec sum = whole_sum(tile.sums[r][v]), scale = splat(x[r * stride].scale);
        if constexpr (kIsInt4) {
          sum = ::mul_add((Vec)(both & 0xffff0000u), splat(-x[r * stride].sum), sum);
          scale *= (Vec)(both << 16);
        }
        totals[r][v] = ::mul_add(sum, scale, totals[r][v]);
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
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  constexpr int kCount = Format::kGroup / kLanes;
  InputGroup<Format>* group = x + row * num_groups;
  for (int64_t k = 0; k < m.depth; k += Format::kGroup, ++group) {
    Vec values[kCount], top{};
    UNROLL for (int i = 0; i < kCount; ++i) {
      values[i] = load_n(inputs + k + i * kLanes, m.depth - k - i * kLanes);
      top = max(top, (Vec)((Words)values[i] & 0x7fffffffu));
    }
    const float scale = std::max(max_lanes(top) * (1.f / 127), kSmallestScale), inverse = 1 / scale;
    IntVec sums{};
    UNROLL for (int i = 0; i < kCount; ++i) {
      const IntVec rounded = to_integers(values[i] * inverse);
      const Bytes bytes = __builtin_convertvector(__builtin_convertvector(rounded, Shorts), Bytes);
      std::memcpy(group->values + i * kLanes, &bytes, kLanes);
      sums += rounded;
    }
    group->scale = scale, group->sum = sum_lanes(to_floats(sums));
  }
}

template <class Format>
void IntegerProduct<Format>::multiply(int64_t first, int64_t last, int64_t first_row, int64_t last_row) const {
  constexpr int64_t kBytes = kWordLineBytes / kCacheLines;
  const auto start_of = [&](int64_t panel) {
    return static_cast<const char*>(m.weights) + panel * Format::panel_lines(m.depth) * kWordLineBytes;
  };
  if (last_row - first_row <= kTileRows)
    return each_stream(first, last, last_row - first_row, [&](int64_t start, int64_t gap, auto rows, auto streams) {
      Prefetch prefetch{start_of(start) + kAheadBytes / streams, kBytes};
      for (int64_t panel = start; panel < start + gap; ++panel)
        multiply_tile<Format, rows, streams>(*this, {first_row, panel, gap, 0}, prefetch);
    });
  for (int64_t panel = first; panel < last; ++panel) {
    Prefetch prefetch{start_of(panel + 1), ceil_div(kBytes, count_tiles(first_row, last_row))};
    each_tile(first_row, last_row, [&](int64_t row, auto rows) {
      multiply_tile<Format, rows, 1>(*this, {row, panel, 0, 0}, prefetch);
    });
  }
}

template struct IntegerProduct<Int4>;
#if defined(__AVX512BF16__)
template struct IntegerProduct<Int8>;
#endif
