// The register tile behind every matrix product: linear layers, Q x K and P x V.
//
// Each output element is one chain of multiply-adds in index order, whatever the tile's shape.
// That is why a row's bits do not depend on the batch around it.
#pragma once

#include <utility>

#include "dtypes.h"
#include "scratch.h"
#include "tile_avx2.h"

constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;  // what fits in registers beside six rows

#if defined(__AVX512BF16__)
template <class T>
constexpr bool kHasDotProduct = kPack<T> == 2;

INLINE void store_left(BFloat16* to, Vec v) {
  const __m256bh narrowed = _mm512_cvtneps_pbh(v);
  std::memcpy(to, &narrowed, sizeof narrowed);
}

// Each lane of `a` and `b` is a pair of bfloat16.
INLINE Vec mul_add(IntVec a, IntVec b, Vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#else
template <class T>
constexpr bool kHasDotProduct = kIsQuantized<T>;
#endif

// The type of the left operand when the right is T. Against int8 it has 16 bits, since a model's
// few huge activations would leave 8 bits nothing for the rest.
template <class T>
using Left = std::conditional_t<kIsQuantized<T>, int16_t, std::conditional_t<kHasDotProduct<T>, T, float>>;

INLINE void store_left(float* to, Vec v) { store(to, v); }

INLINE void store_left(int16_t* to, Vec v) {
  const Shorts narrowed = __builtin_convertvector(to_integers(v), Shorts);
  std::memcpy(to, &narrowed, sizeof narrowed);
}

// Converts `n` values to a left operand, padded with zeros to whole vectors. Returns the scale by
// which an integer product must be multiplied.
template <class L>
INLINE float copy_left(L* to, const float* from, int64_t n) {
  float scale = 1;
  if constexpr (std::is_integral_v<L>) {
    const int64_t top = std::min<int64_t>(INT16_MAX, INT32_MAX / 127 / n);  // no sum overflows
    scale = std::max(largest_size(from, n) / top, kSmallestScale);
  }
  for (int64_t i = 0; i < n; i += kLanes) {
    const Vec v = load_n(from + i, n - i);
    store_left(to + i, std::is_integral_v<L> ? v * (1 / scale) : v);
  }
  return scale;
}

template <class Body, int... Index>
INLINE void repeat(Body body, std::integer_sequence<int, Index...>) {
  (body(std::integral_constant<int, Index>{}), ...);
}

// A loop whose index is a constant. With a variable, compilers keep a tile's sums in memory.
template <int Count, class Body>
INLINE void repeat(Body body) { repeat(body, std::make_integer_sequence<int, Count>{}); }

template <class T, int Rows, int Vectors>
struct Tile {
  using Sum = std::conditional_t<kIsQuantized<T>, IntVec, Vec>;
  Sum sums[Rows][Vectors];

  INLINE Tile() {
    each([](Sum& sum, int, int) { sum = Sum{}; });
  }

  template <class Visit>
  INLINE void each(Visit visit) {
    repeat<Rows * Vectors>([&](auto i) FLAT { visit(sums[i / Vectors][i % Vectors], i / Vectors, i % Vectors); });
  }

  // Adds kPack<T> steps of the summed axis. `right(v)` is the address of the v-th vector.
  template <int LeftStride, class Right>
  INLINE void add(const Left<T>* left, Right right) {
#if defined(HAS_FULL_TILE_STEP)
    if constexpr (std::is_same_v<T, BFloat16> && (Rows == 6 || Rows == 3) && Rows * Vectors == 12)
      return full_tile_step<LeftStride>(sums, left, right);
#endif
    if constexpr (kHasDotProduct<T>) {
      add_products([&](int r) { return IntVec{} + load_as<int32_t>(left + r * LeftStride); },
                   [&](int v) {
                     if constexpr (kIsQuantized<T>) return widen(right(v), 0);
                     else return load_as<IntVec>(right(v));
                   });
    } else {
      UNROLL for (int part = 0; part < kPack<T>; ++part)
        add_products([&](int r) { return splat(left[r * LeftStride + part]); },
                     [&](int v) { return widen(right(v), part); });
    }
  }

  // The shorter side waits in registers while the longer one passes.
  template <class A, class B>
  INLINE void add_products(A a, B b) {
    if constexpr (Rows < Vectors) {
      decltype(a(0)) held[Rows];
      repeat<Rows>([&](auto r) FLAT { held[r] = a(r); });
      repeat<Vectors>([&](auto v) FLAT {
        const auto passing = b(v);
        repeat<Rows>([&](auto r) FLAT { sums[r][v] = mul_add(held[r], passing, sums[r][v]); });
      });
    } else {
      decltype(b(0)) held[Vectors];
      repeat<Vectors>([&](auto v) FLAT { held[v] = b(v); });
      repeat<Rows>([&](auto r) FLAT {
        const auto passing = a(r);
        repeat<Vectors>([&](auto v) FLAT { sums[r][v] = mul_add(passing, held[v], sums[r][v]); });
      });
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
