// What this processor can run. Python asks the portable build, and then loads the best one.
#include "simd.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

// native.py has the same number. Both rise whenever a call's arguments or a layout change.
EXPORT int64_t interface_version() { return 15; }

// 0: portable only. 1: AVX2 too. 2: AVX-512 BF16 and VNNI too.
EXPORT int64_t cpu_level() {
#if defined(__x86_64__)
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool bf16 = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
  return avx512 && bf16 ? 2 : 1;
#else
  return 0;
#endif
}
