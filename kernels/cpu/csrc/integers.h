// Products of int4 or int8 weights with inputs that are rounded to eight bits, in small groups.
//
// A group has a scale of its own, so one huge activation coarsens only its neighbours. Its products
// add up exactly, and the groups are then added in order, so no bit depends on the tile.
// kernels/cpu/packing.py describes the layouts.
#pragma once

#include "panels.h"

constexpr int64_t kWordLineBytes = 4 * kPanelColumns;  // a 32-bit word for each output of a panel
constexpr int kCacheLines = ceil_div(kWordLineBytes, 64);
constexpr int64_t kCacheLineBytes = kWordLineBytes / kCacheLines;

// Each lane has four bytes. Inputs are signed, and weights are from 0 to `Most`.
struct Inputs { IntVec lanes; };
template <int Most>
struct Weights { IntVec lanes; };

// Whether a lane keeps two sums of 16 bits. Each then gets 16 products of at most 15 x 127.
template <int Most>
constexpr bool kSumsInPairs = !kHasByteProduct && Most <= 15;

INLINE IntVec add_pairs(IntVec sums) { return mul_add(sums, IntVec{} + 0x10001, IntVec{}); }

// Adds each lane's dot product to `sum`.
template <int Most>
INLINE IntVec mul_add(Inputs x, Weights<Most> w, IntVec sum) {
#if defined(__AVX512BF16__)
  return (IntVec)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w.lanes, (__m512i)x.lanes);
#else
  typedef int16_t Pairs __attribute__((vector_size(kLanes * 4)));
  const Pairs even = (Pairs)x.lanes << 8 >> 8, odd = (Pairs)x.lanes >> 8;
  const Pairs low = (Pairs)w.lanes & 255, high = (Pairs)((Words)w.lanes >> 8) & 255;
  if constexpr (Most > 127)  // two products would not fit in 16 bits
    return mul_add((IntVec)even, (IntVec)low, mul_add((IntVec)odd, (IntVec)high, sum));
#if defined(__AVX2__)
  const Pairs pairs = (Pairs)_mm256_maddubs_epi16((__m256i)w.lanes, (__m256i)x.lanes);
#else
  const Pairs pairs = even * low + odd * ((Pairs)w.lanes >> 8);
#endif
  return kSumsInPairs<Most> ? (IntVec)((Pairs)sum + pairs) : sum + add_pairs((IntVec)pairs);
#endif
}

struct Rounded { float scale, sum; };  // the sum is that of the bytes

// Rounds a group of inputs, of which only the first `n` may exist.
template <int Size>
INLINE Rounded round_to_bytes(const float* inputs, int64_t n, int8_t (&to)[Size]) {
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  Vec values[Size / kLanes], top{};
  UNROLL for (int i = 0; i < Size / kLanes; ++i) {
    values[i] = load_n(inputs + i * kLanes, n - i * kLanes);
    top = max(top, (Vec)((Words)values[i] & 0x7fffffffu));
  }
  const float scale = std::max(max_lanes(top) * (1.f / 127), kSmallestScale), inverse = 1 / scale;
  IntVec sums{};
  UNROLL for (int i = 0; i < Size / kLanes; ++i) {
    const IntVec rounded = to_integers(values[i] * inverse);
    const Bytes bytes = __builtin_convertvector(__builtin_convertvector(rounded, Shorts), Bytes);
    std::memcpy(to + i * kLanes, &bytes, kLanes);
    sums += rounded;
  }
  return {scale, sum_lanes(to_floats(sums))};
}

struct Int4 {
  static constexpr int kGroup = 32, kPerWord = 8;
  static int64_t panel_lines(int64_t depth) { return ceil_div(depth, kGroup) * (kGroup / kPerWord + 1); }
};

struct Int8 {
  static constexpr int kGroup = 128, kPerWord = 4;
  static int64_t panel_lines(int64_t depth) { return ceil_div(depth, kPerWord); }
};

template <class Format>
struct InputGroup {
  int8_t values[Format::kGroup];
  float scale, sum;
};

template <class Format>
struct IntegerProduct : Output {
  InputGroup<Format>* x;  // [row][group]
  int64_t num_groups;

  void prepare(int64_t row, const float* inputs) const;
  void multiply(int64_t first_panel, int64_t last_panel, int64_t first_row, int64_t last_row) const;
};
