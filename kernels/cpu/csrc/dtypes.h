// The types that weights and KV are stored in. Sums are float32, or exact integers.
#pragma once

#include <type_traits>

#include "simd.h"

enum class Dtype : int64_t { kFloat32, kBFloat16, kFloat16, kInt8, kInt4 };  // as numbered in native.py

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

// Calls `body` with a value of the type that `dtype` names. Only integers.h reads int4.
template <class Body>
INLINE void with_dtype(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat32: return body(float{});
    case Dtype::kBFloat16: return body(BFloat16{});
    case Dtype::kFloat16: return body(Float16{});
    case Dtype::kInt8: return body(int8_t{});
    case Dtype::kInt4: __builtin_trap();
  }
}

// Such values come with scales, as kernels/quantization.py describes.
template <class T>
constexpr bool kIsQuantized = std::is_same_v<T, int8_t>;
constexpr float kSmallestScale = 0x1p-100f;

// How many neighbours along a matmul's summed axis share one lane of a packed operand.
template <class T>
constexpr int kPack = std::is_same_v<T, BFloat16> || kIsQuantized<T> ? 2 : 1;

INLINE void narrow(float* to, float x) { *to = x; }

INLINE void narrow(int8_t* to, float x) { *to = to_integers(splat(x))[0]; }

INLINE void narrow(BFloat16* to, float x) {
  const uint32_t bits = load_as<uint32_t>(&x);
  to->bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE void narrow(Float16* to, float x) {
#if defined(__F16C__)
  to->bits = _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
  const uint32_t sign = load_as<uint32_t>(&x) >> 16 & 0x8000;
  const float size = std::fabs(x);
  const uint32_t bits = load_as<uint32_t>(&size);
  if (x != x) to->bits = 0x7e00;
  else if (size >= 65520.f) to->bits = sign | 0x7c00;
  else if (size < 0x1p-14f) to->bits = sign | uint32_t(std::nearbyint(size * 0x1p24f));
  else to->bits = sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
#endif
}

// One vector of a packed operand as float32: element `part` of each lane.
INLINE Vec widen(const float* from, int) { return load(from); }

// Masking the odd elements would cost a register that AVX2 cannot spare. This reads 2 bytes more.
INLINE Vec widen(const BFloat16* from, int part) { return (Vec)(load_as<Words>(from + part) << 16); }

INLINE Vec widen(const Float16* from, int) {
#if defined(__AVX512BF16__)
  return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(from));  // unmasked, GCC 12 warns in error
#elif defined(__F16C__)
  return _mm256_cvtph_ps(load_as<__m128i>(from));
#else
  const Words bits = __builtin_convertvector(load_as<HalfWords>(from), Words);
  const Words size = (bits & 0x7fff) << 13;
  const Words rebiased = (Words)((Vec)size * 0x1p112f);
  const Words special = (Words)(size >= 0x7c00u << 13) & 0x7f800000u;  // infinity or NaN
  return (Vec)(rebiased | special | (bits & 0x8000) << 16);
#endif
}

// Both elements of each lane, as 16-bit integers.
INLINE IntVec widen(const int8_t* from, int) {
#if defined(__AVX512BF16__)
  return (IntVec)_mm512_cvtepi8_epi16(load_as<__m256i>(from));
#elif defined(__AVX2__)
  return (IntVec)_mm256_cvtepi8_epi16(load_as<__m128i>(from));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes * 2)));
  typedef int16_t Pairs __attribute__((vector_size(kLanes * 4)));
  return (IntVec)__builtin_convertvector(load_as<Bytes>(from), Pairs);
#endif
}

template <class T>
INLINE float widen_one(T x) {
  const T lanes[kLanes * kPack<T>] = {x};
  if constexpr (kIsQuantized<T>) return x;
  else return widen(lanes, 0)[0];
}

// These two give each lane one narrow integer. GCC would convert by halves, or one by one.
INLINE Words load_half_words(const void* from) {
#if defined(__AVX512BF16__)
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, load_as<__m256i>(from));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32(load_as<__m128i>(from));
#else
  return __builtin_convertvector(load_as<HalfWords>(from), Words);
#endif
}

INLINE IntVec load_bytes(const uint8_t* from) {
#if defined(__AVX512BF16__)
  return (IntVec)_mm512_maskz_cvtepu8_epi32(0xffff, load_as<__m128i>(from));
#elif defined(__AVX2__)
  return (IntVec)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from)));
#else
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(__builtin_convertvector(load_as<Bytes>(from), HalfWords), IntVec);
#endif
}

// A vector of neighbours, which are not packed.
INLINE Vec load(const BFloat16* from) { return (Vec)(load_half_words(from) << 16); }
