// Products with packed matrices, for the kernels that choose among several.
#pragma once

#include <vector>

#include "dtypes.h"

struct Coding;

// A packed matrix. kernels/cpu/packing.py describes the layouts, and lists the same fields in order.
struct Matrix {
  const void* weights;
  const float *scales, *bias;  // padded to whole panels, or null
  const Coding* coding;        // if the weights are codes, with scales of their own
  const int32_t* input_order;  // or null
  int64_t num_columns, depth;
  int64_t group_size;  // 0 unless the weights are FP8 or codes
  Dtype dtype;         // if they are, the model's
};

// Some rows of x, times one matrix. Strides lead from a row to the next.
struct Job {
  const Matrix* matrix;
  const float* x;
  int64_t x_stride;
  const int32_t* rows;  // those of x to take, or null for the first ones
  int64_t num_rows;
  float* out;
  int64_t out_stride;
};

// Spreads the threads over the jobs and their panels. Each row gets the bits that `linear` gives it.
void multiply_each(const std::vector<Job>& jobs);
