// Expanding FP8 weights, exactly and without their scales, into what a tile reads.
//
// The bytes of two steps of a panel's depth become those two steps of a plain panel.
// That is float32, or bfloat16 where the processor multiplies it.
#pragma once

#include "panels.h"

typedef uint16_t Pairs __attribute__((vector_size(kLanes * 4)));
typedef int16_t SignedPairs __attribute__((vector_size(kLanes * 4)));

#if defined(__AVX512BF16__)
// Each element of `indices` names one of the table's 32 with its low five bits.
INLINE Pairs look_up(Pairs table, Pairs indices) {
  return (Pairs)_mm512_permutexvar_epi16((__m512i)indices, (__m512i)table);
}

// The bfloat16 of `unit` times each whole number from 0 on.
INLINE Pairs multiples(float unit) {
  const Vec low = to_floats(lane_ids());
  return (Pairs)_mm512_cvtne2ps_pbh((low + kLanes) * unit, low * unit);
}
#endif

// An e4m3's bits, moved into a wider float's, keep their value but for the exponent's bias.
struct Fp8 {
  static constexpr int kBytes = 2 * kPanelColumns;
  static constexpr float kShrinkage = 256;  // the expanded values are this many times too small

  INLINE static void expand(const uint8_t* from, float* to) {
    repeat<kTileVectors>([&](auto i) FLAT {  // two vectors of one step at a time
      const uint8_t* pairs = from + i % (kTileVectors / 2) * 4 * kLanes;
      constexpr int kShift = i < kTileVectors / 2 ? 8 : 0;  // brings that step's byte to the top
#if defined(__F16C__)
      const Pairs halves = (Pairs)((SignedPairs)(load_as<Pairs>(pairs) << kShift) >> 1) & 0xbf80;
      UNROLL for (int v = 0; v < 2; ++v)
        store(to + (2 * i + v) * kLanes, widen(reinterpret_cast<const Float16*>(&halves) + v * kLanes, 0));
#else
      UNROLL for (int v = 0; v < 2; ++v) {
        const IntVec top = (IntVec)(load_half_words(pairs + v * 2 * kLanes) << (16 + kShift));
        store(to + (2 * i + v) * kLanes, (Vec)((Words)(top >> 4) & 0x87f00000u) * 0x1p112f);
      }
#endif
    });
  }

#if defined(__AVX512BF16__)
  // The dot product takes a subnormal bfloat16 for zero, so subnormals are made normal by a table.
  INLINE static void expand(const uint8_t* from, BFloat16* to) {
    const auto as_if_normal = [](Pairs codes) { return (codes << 4 & 0x87f0) | 0x3800; };
    const Pairs excess = as_if_normal((Pairs)(lane_ids() * 0x20002 + 0x10000)) - multiples(0x1p-17f);
    repeat<kTileVectors>([&](auto v) FLAT {
      const Pairs codes = (Pairs)_mm512_cvtepi8_epi16(load_as<__m256i>(from + v * 2 * kLanes));
      const __m512i bits = (__m512i)as_if_normal(codes);
      const __mmask32 is_subnormal = _mm512_testn_epi16_mask((__m512i)codes, _mm512_set1_epi16(0x78));
      store(reinterpret_cast<float*>(to) + v * kLanes,
            (Vec)_mm512_mask_sub_epi16(bits, is_subnormal, bits, (__m512i)look_up(excess, codes)));
    });
  }
#endif
};
