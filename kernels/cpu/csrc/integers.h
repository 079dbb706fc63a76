// Products of int4 or int8 weights with inputs that are rounded to eight bits, in small groups.
//
// A group has a scale of its own, so one huge activation coarsens only its neighbours. Its products
// add up exactly, and the groups are then added in order, so no bit depends on the tile.
// kernels/cpu/packing.py describes the layouts.
#pragma once

#include "panels.h"

constexpr int64_t kWordLineBytes = 4 * kPanelColumns;  // a 32-bit word for each output of a panel

struct Int4 {
  static constexpr int kGroup = 32, kPerWord = 8;
  static int64_t panel_lines(int64_t depth) { return ceil_div(depth, kGroup) * (kGroup / kPerWord + 1); }
};

struct Int8 {
  static constexpr int kGroup = 128, kPerWord = 4;
  static int64_t panel_lines(int64_t depth) { return ceil_div(depth, kPerWord); }
};

template <class Format>
struct InputGroup {
  int8_t values[Format::kGroup];
  float scale, sum;
};

template <class Format>
struct IntegerProduct {
  Matrix m;
  InputGroup<Format>* x;  // [row][group]
  float* out;
  int64_t out_stride, num_groups;

  void prepare(int64_t row, const float* inputs) const;
  void multiply(int64_t first_panel, int64_t last_panel, int64_t first_row, int64_t last_row) const;
};
