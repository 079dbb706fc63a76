// One vector type and its arithmetic, for whichever instruction set this library is built for.
//
// The build turns off floating-point contraction, so an expression rounds the same way wherever
// it is inlined. Tails go through the same vector code as bodies (`load_n`, `store_n`).
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))
#define FLAT __attribute__((always_inline))
#define INLINE inline FLAT
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

#if defined(__AVX512BF16__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr float kLog2E = 1.44269504088896341f;

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t IntVec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4)));
typedef uint16_t HalfWords __attribute__((vector_size(kLanes * 2)));
typedef int16_t Shorts __attribute__((vector_size(kLanes * 2)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class To>
INLINE To load_as(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec load(const float* from) { return load_as<Vec>(from); }
INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

#if defined(__AVX512BF16__)
INLINE __mmask16 first_lanes(int64_t n) { return (1 << std::max<int64_t>(n, 0)) - 1; }
INLINE Vec load_tail(const float* from, int64_t n, float fill) {
  return _mm512_mask_loadu_ps(splat(fill), first_lanes(n), from);
}
INLINE void store_tail(float* to, Vec v, int64_t n) { _mm512_mask_storeu_ps(to, first_lanes(n), v); }
#else
// Tails are rare, and inlined into every tile this would slow the build down.
__attribute__((noinline)) inline void copy_tail(float* to, const float* from, int64_t n) {
  if (n > 0) std::memcpy(to, from, n * sizeof(float));
}
INLINE Vec load_tail(const float* from, int64_t n, float fill) {
  float lanes[kLanes];
  store(lanes, splat(fill));
  copy_tail(lanes, from, n);
  return load(lanes);
}
INLINE void store_tail(float* to, Vec v, int64_t n) {
  float lanes[kLanes];
  store(lanes, v);
  copy_tail(to, lanes, n);
}
#endif

// Reads the first `n` lanes, if there are fewer than a vector's, and fills the rest.
INLINE Vec load_n(const float* from, int64_t n, float fill = 0) {
  if (__builtin_expect(n >= kLanes, 1)) return load(from);
  return load_tail(from, n, fill);
}

INLINE void store_n(float* to, Vec v, int64_t n) {
  if (__builtin_expect(n >= kLanes, 1)) return store(to, v);
  store_tail(to, v, n);
}

INLINE IntVec lane_ids() {
  static constexpr int32_t ids[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_as<IntVec>(ids);
}

INLINE Vec mul_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512BF16__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

// Each lane of `a` and `b` is a pair of 16-bit integers. Adds their dot product to `c`.
INLINE IntVec mul_add(IntVec a, IntVec b, IntVec c) {
#if defined(__AVX512BF16__)
  return (IntVec)_mm512_dpwssd_epi32((__m512i)c, (__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return c + (IntVec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  const auto low = [](IntVec x) { return (IntVec)((Words)x << 16) >> 16; };
  return c + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

INLINE Vec to_floats(IntVec v) { return __builtin_convertvector(v, Vec); }

// To the nearest, and of two to the even one, for sizes below 2^22. See pow2 for the trick.
INLINE IntVec to_integers(Vec v) { return (IntVec)(v + 12582912.f) - (IntVec)splat(12582912.f); }

template <class V>
INLINE V max(V a, V b) { return a > b ? a : b; }

// Folds the lanes as a fixed tree, by halves.
template <class Fold>
INLINE float fold_lanes(Vec v, Fold fold) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &v, sizeof v);
  UNROLL for (int half = kLanes / 8; half > 0; half /= 2)
    UNROLL for (int i = 0; i < half; ++i) quads[i] = fold(quads[i], quads[i + half]);
  return fold(fold(quads[0][0], quads[0][2]), fold(quads[0][1], quads[0][3]));
}

INLINE float sum_lanes(Vec v) { return fold_lanes(v, [](auto a, auto b) { return a + b; }); }
INLINE float max_lanes(Vec v) { return fold_lanes(v, [](auto a, auto b) { return max(a, b); }); }

INLINE float largest(const float* x, int64_t n) {
  Vec tops[4] = {splat(-INFINITY), splat(-INFINITY), splat(-INFINITY), splat(-INFINITY)};
  int64_t i = 0;
  for (; i + 4 * kLanes <= n; i += 4 * kLanes)
    UNROLL for (int v = 0; v < 4; ++v) tops[v] = max(load(x + i + v * kLanes), tops[v]);
  for (; i < n; i += kLanes) tops[0] = max(load_n(x + i, n - i, -INFINITY), tops[0]);
  return max_lanes(max(max(tops[0], tops[1]), max(tops[2], tops[3])));
}

INLINE float largest_size(const float* x, int64_t n) {
  Vec largest{};
  for (int64_t i = 0; i < n; i += kLanes)
    largest = max(largest, (Vec)((Words)load_n(x + i, n - i) & 0x7fffffffu));
  return max_lanes(largest);
}

// 2^x for x <= 127, to about one unit in the last place. Exactly 1 at 0, and 0 from -127 down.
INLINE Vec pow2(Vec x) {
  x = max(x, splat(-127));
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves the biased exponent in the low bits.
  const Vec shift = splat(12582912.f + 127);
  const Vec rounded = x + shift;
  const Vec fraction = x - (rounded - shift);
  Vec series = splat(1.5403530e-4f);  // ln(2)^k / k!, from k = 6 down
  UNROLL for (float c : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, .24022651f, .69314718f, 1.f})
    series = mul_add(series, fraction, splat(c));
  return series * (Vec)((Words)rounded << 23);
}

// x / (1 + e^-gate), which is x times the sigmoid of the gate.
INLINE Vec gated(Vec x, Vec gate) { return x / (1 + pow2(-max(gate * kLog2E, splat(-126)))); }

INLINE Vec tanh(Vec x) {
  const Words sign = (Words)x & 0x80000000u;
  const Vec size = (Vec)((Words)x ^ sign), decay = pow2(size * (-2 * kLog2E));
  Vec series = splat(62.f / 2835);  // near 0, where 1 - decay would lose its digits
  UNROLL for (float c : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = mul_add(series, x * x, splat(c));
  return size > .25f ? (Vec)((Words)((1 - decay) / (1 + decay)) | sign) : series * x;
}
