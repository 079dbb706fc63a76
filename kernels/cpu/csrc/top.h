// Picking the largest few of a line: its likeliest tokens, or a token's experts.
#pragma once

#include "simd.h"

// Their indices, in order. Ties go to the lowest, and even among NaNs they are distinct.
// An insertion sort, which after the first few runs almost nothing gets into.
inline void find_top(const float* x, int64_t n, int32_t* top, int64_t num_top) {
  constexpr int64_t kRun = 8 * kLanes;  // elements that one comparison can rule out
  int64_t size = 0;
  for (int64_t first = 0; first < n; first += kRun) {
    const int64_t last = std::min(n, first + kRun);
    if (size == num_top && !(largest(x + first, last - first) > x[top[size - 1]])) continue;
    for (int64_t id = first; id < last; ++id) {
      if (size == num_top && !(x[id] > x[top[size - 1]])) continue;
      int64_t place = size < num_top ? size++ : size - 1;
      for (; place > 0 && x[id] > x[top[place - 1]]; --place) top[place] = top[place - 1];
      top[place] = id;
    }
  }
}
