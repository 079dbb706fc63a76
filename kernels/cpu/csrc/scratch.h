// Working memory that grows to the largest size asked for, aligned to a cache line.
#pragma once

#include <vector>

#include "simd.h"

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
