// The register tile behind every matrix product: linear layers, Q x K and P x V.
//
// Each output element is one chain of multiply-adds in index order, whatever the tile's shape.
// That is why a row's bits do not depend on the batch around it.
#pragma once

#include <vector>

#include "dtypes.h"

constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;  // what fits in registers beside six rows

// The type of the left operand when the right is T. Only the bfloat16 dot product narrows it.
#if defined(__AVX512BF16__)
template <class T>
using Left = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16, float>;

INLINE void store_left(BFloat16* to, Vec v) {
  const __m256bh narrowed = _mm512_cvtneps_pbh(v);
  std::memcpy(to, &narrowed, sizeof narrowed);
}
#else
template <class T>
using Left = float;
#endif

INLINE void store_left(float* to, Vec v) { store(to, v); }

// Converts `n` values to a left operand, padded with zeros to whole vectors.
template <class L>
INLINE void copy_left(L* to, const float* from, int64_t n) {
  for (int64_t i = 0; i < n; i += kLanes) store_left(to + i, load_n(from + i, n - i));
}

template <class T, int Rows, int Vectors>
struct Tile {
  Vec sums[Rows][Vectors];

  template <class Visit>
  INLINE void each(Visit visit) {
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < Vectors; ++v) visit(sums[r][v], r, v);
  }

  INLINE void clear() {
    each([](Vec& sum, int, int) { sum = Vec{}; });
  }

  // Adds kPack<T> steps of the summed axis. `right(v)` is the address of the v-th vector.
  template <class Right>
  INLINE void add(const Left<T>* left, int64_t left_stride, Right right) {
#if defined(__AVX512BF16__)
    if constexpr (std::is_same_v<T, BFloat16>) {
      add_products([&](int r) { return _mm512_set1_epi32(load_as<int32_t>(left + r * left_stride)); },
                   [&](int v) { return _mm512_loadu_si512(right(v)); },
                   [](__m512i a, __m512i b, Vec sum) -> Vec {
                     return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
                   });
    } else
#endif
    {
      UNROLL for (int part = 0; part < kPack<T>; ++part)
        add_products([&](int r) { return splat(left[r * left_stride + part]); },
                     [&](int v) { return widen(right(v), part); },
                     [](Vec a, Vec b, Vec sum) { return mul_add(a, b, sum); });
    }
  }

 private:
  // The shorter side waits in registers while the longer one passes.
  template <class A, class B, class MulAdd>
  INLINE void add_products(A a, B b, MulAdd mul_add) {
    if constexpr (Rows < Vectors) {
      decltype(a(0)) held[Rows];
      UNROLL for (int r = 0; r < Rows; ++r) held[r] = a(r);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const auto passing = b(v);
        UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = mul_add(held[r], passing, sums[r][v]);
      }
    } else {
      decltype(b(0)) held[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) held[v] = b(v);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const auto passing = a(r);
        UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = mul_add(passing, held[v], sums[r][v]);
      }
    }
  }
};

// Calls `body` with `count`, from 1 to Most, as a compile-time constant.
template <int Most, class Body>
INLINE void with_constant(int64_t count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

// Working memory that grows to the largest size asked for, aligned to a cache line.
class Scratch {
 public:
  template <class T>
  T* get(int64_t count) {
    const size_t num_lines = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines_.size() < num_lines) lines_.resize(num_lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line { char bytes[64]; };
  std::vector<Line> lines_;
};
