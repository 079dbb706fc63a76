// One step of the two bfloat16 tiles that take all 16 registers of AVX2: 6 x 2, and 3 x 4.
//
// Compilers add copies and spills to these, which cost 6 to 30 %. The arithmetic is that of the
// generic tile, in the same order.
#pragma once

#include "dtypes.h"

#if defined(__AVX2__) && !defined(__AVX512BF16__)
#define HAS_FULL_TILE_STEP

// Adds `left` x the two vectors to some rows: the even elements of the pairs, and then the odd.
#define STEP(ROWS, first, second, ...)                                                          \
  asm("vmovups %[v0], %%ymm13\n vpslld $16, %%ymm13, %%ymm13\n"                                 \
      "vmovups %[v1], %%ymm14\n vpslld $16, %%ymm14, %%ymm14\n" ROWS(0)                         \
      "vpand %[v0], %[odd], %%ymm13\n"                                                          \
      "vpand %[v1], %[odd], %%ymm14\n" ROWS(1)                                                  \
      : __VA_ARGS__                                                                             \
      : [left] "r"(left), [stride] "i"(LeftStride * sizeof *left),                              \
        [odd] "x"(Words{} + 0xffff0000u), [v0] "m"(*reinterpret_cast<const __m256i_u*>(first)), \
        [v1] "m"(*reinterpret_cast<const __m256i_u*>(second)),                                  \
        "m"(*reinterpret_cast<const float(*)[5 * LeftStride + 2]>(left))                        \
      : "xmm13", "xmm14", "xmm15")
#define ROW(row, part, sum0, sum1)                                   \
  "vbroadcastss " #row "*%c[stride]+4*" #part "(%[left]), %%ymm15\n" \
  "vfmadd231ps %%ymm13, %%ymm15, %" #sum0 "\n"                       \
  "vfmadd231ps %%ymm14, %%ymm15, %" #sum1 "\n"
#define THREE_ROWS(part) ROW(0, part, 0, 1) ROW(1, part, 2, 3) ROW(2, part, 4, 5)
#define SIX_ROWS(part) THREE_ROWS(part) ROW(3, part, 6, 7) ROW(4, part, 8, 9) ROW(5, part, 10, 11)
#define SUMS(row, v) "+x"(sums[row][v]), "+x"(sums[row][v + 1])

template <int LeftStride, class Right>
INLINE void full_tile_step(Vec (&sums)[6][2], const float* left, Right right) {
  STEP(SIX_ROWS, right(0), right(1), SUMS(0, 0), SUMS(1, 0), SUMS(2, 0), SUMS(3, 0), SUMS(4, 0), SUMS(5, 0));
}

template <int LeftStride, class Right>
INLINE void full_tile_step(Vec (&sums)[3][4], const float* left, Right right) {
  STEP(THREE_ROWS, right(0), right(1), SUMS(0, 0), SUMS(1, 0), SUMS(2, 0));
  STEP(THREE_ROWS, right(2), right(3), SUMS(0, 2), SUMS(1, 2), SUMS(2, 2));
}

#undef STEP
#undef ROW
#undef THREE_ROWS
#undef SIX_ROWS
#undef SUMS
#endif
