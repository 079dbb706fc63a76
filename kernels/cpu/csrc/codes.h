// Products with matrices of small integer codes, in which all published formats but FP8 are kept.
//
// A slice of a panel first has its scales expanded to float32, whatever their types and levels. Its
// codes then meet inputs in eight bits, as in integers.h. In a float32 model they are dequantized
// instead, so that nothing is rounded. kernels/cpu/packing.py describes the layouts.
#pragma once

#include "integers.h"

constexpr int kRun = 32;  // codes that take a whole number of words

// As numbered in packing.py.
enum class ScaleType : int64_t { kFloat32, kBFloat16, kFloat16, kInt8, kE4M3, kE8M0, kLowNibble, kHighNibble };

// A number for each output and each `span` inputs.
struct Scales {
  const void* values;  // or null
  ScaleType type;
  int64_t span;
};

// A weight is (level - zero - zeros) * scales * factors - mins * min_factors.
struct Coding {
  int64_t bits, zero;
  int64_t top_level;   // 0 if each code is its own level
  uint8_t levels[16];  // otherwise
  Scales scales, factors, mins, min_factors, zeros;
};

// Whether the scales may change in the middle of a run.
inline bool has_half_runs(const Matrix& m) {
  const int64_t bits = m.coding->bits;
  return bits < 4 || bits == 6 || (m.group_size < m.depth && m.group_size % kRun);
}

// `Step` inputs share a scale.
template <int Step>
struct CodedProduct : Output {
  struct Group {
    int8_t values[Step];
    float scale, minus_sum;  // of the values once they are scaled
    int32_t start;           // the product with the matrix's one zero point, negated
  };
  Group* x;  // [row][group]
  int64_t num_groups;

  void prepare(int64_t row, const float* inputs) const;
  void multiply(int64_t first_panel, int64_t last_panel, int64_t first_row, int64_t last_row) const;
};

void multiply_dequantized(const Product<float>& p, int64_t first_panel, int64_t last_panel, int64_t first_row,
                          int64_t last_row);

// The weights of one output.
void dequantize_row(const Matrix& m, int64_t output, float* to);
