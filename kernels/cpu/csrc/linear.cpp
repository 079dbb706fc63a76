// Linear layers: preparing the rows, and sharing out the panels between the threads.
#include "codes.h"
#include "graph.h"
#include "threads.h"

namespace {

constexpr int64_t kRowBlock = 32 * kTileRows;  // rows that reuse a slice of the weights

Dtype tile_dtype(const Matrix& m) {
  return m.group_size == 0 || (m.dtype == Dtype::kBFloat16 && kTakesGroups<BFloat16>) ? m.dtype : Dtype::kFloat32;
}

Output output_of(const Job& job) { return {*job.matrix, job.out, job.out_stride}; }

// With room for its rows, which belongs to this thread.
template <class T>
Product<T> product_of(const Job& job) {
  thread_local Scratch scratch[2];
  const Matrix& m = *job.matrix;
  const int64_t num_pieces = ceil_div(m.depth, kDepthBlock<T>) * job.num_rows;
  return {output_of(job), scratch[0].get<Left<T>>(num_pieces * kLeftStride<T>), scratch[1].get<float>(num_pieces),
          job.num_rows, round_up(m.depth, m.group_size ? 2 : kPack<T>)};
}

template <class Format>
IntegerProduct<Format> integer_product_of(const Job& job) {
  thread_local Scratch scratch;
  const int64_t num_groups = ceil_div(job.matrix->depth, Format::kGroup);
  return {output_of(job), scratch.get<InputGroup<Format>>(job.num_rows * num_groups), num_groups};
}

template <int Step>
CodedProduct<Step> coded_product_of(const Job& job) {
  thread_local Scratch scratch;
  const int64_t num_groups = ceil_div(job.matrix->depth, Step);
  return {output_of(job), scratch.get<typename CodedProduct<Step>::Group>(job.num_rows * num_groups), num_groups};
}

template <class Body>
void with_product(const Job& job, Body body) {
  if (job.matrix->dtype == Dtype::kInt4) return body(integer_product_of<Int4>(job));
  if (job.matrix->coding && job.matrix->dtype != Dtype::kFloat32)
    return has_half_runs(*job.matrix) ? body(coded_product_of<kRun / 2>(job)) : body(coded_product_of<kRun>(job));
  with_dtype(tile_dtype(*job.matrix), [&](auto type) {
    if constexpr (kIsQuantized<decltype(type)> && kHasByteProduct) body(integer_product_of<Int8>(job));
    else body(product_of<decltype(type)>(job));
  });
}

// In the order of the matrix's columns. They last until this thread's next call.
const float* inputs_of(const Job& job, int64_t row) {
  const Matrix& m = *job.matrix;
  const float* x = job.x + (job.rows ? job.rows[row] : row) * job.x_stride;
  if (!m.input_order) return x;
  thread_local Scratch scratch;
  float* ordered = scratch.get<float>(m.depth);
  for (int64_t k = 0; k < m.depth; ++k) ordered[k] = x[m.input_order[k]];
  return ordered;
}

template <class InBytes>
void prepare_row(const InBytes& p, int64_t row, const float* x) { p.prepare(row, x); }

template <class T>
void prepare_row(const Product<T>& p, int64_t row, const float* x) {
  const int64_t depth = p.m.depth;
  for (int64_t k = 0; k < depth; k += kDepthBlock<T>) {
    const int64_t piece = p.piece(row, k);
    p.x_scales[piece] = copy_left(p.x + piece * kLeftStride<T>, x + k, std::min(kDepthBlock<T>, depth - k));
  }
}

// Panels from `first` to `last`. Runs get shorter, so that the threads end together.
struct Run {
  int64_t first, last;

  Run(const Matrix& m, int64_t index, int64_t num_runs) {
    const int64_t count = ceil_div(m.num_columns, kPanelColumns);
    const auto start = [&](int64_t left) { return count - count * left * left / (num_runs * num_runs); };
    first = start(num_runs - index), last = start(num_runs - index - 1);
  }
};

template <class T>
void multiply_run(const Product<T>& p, Run run, int64_t first_row, int64_t last_row) {
  if constexpr (std::is_same_v<T, float>)
    if (p.m.coding) return multiply_dequantized(p, run.first, run.last, first_row, last_row);
  if constexpr (kTakesGroups<T>)
    if (p.m.group_size) return multiply_grouped(p, run.first, run.last, first_row, last_row);
  if (last_row - first_row <= kTileRows) return stream_panels(p, run.first, run.last, first_row, last_row);
  for (int64_t panel = run.first; panel < run.last; ++panel) multiply_panel(p, panel, first_row, last_row);
}

template <class InBytes>
void multiply_run(const InBytes& p, Run run, int64_t first_row, int64_t last_row) {
  p.multiply(run.first, run.last, first_row, last_row);
}

template <class AnyProduct>
void multiply_one(const AnyProduct& p, const Job& job) {
  parallel_rows(job.num_rows, p.m.depth, [&](int64_t row) { prepare_row(p, row, inputs_of(job, row)); });
  const int64_t threads = num_threads(), num_runs = threads == 1 ? 1 : (job.num_rows <= kFewTiles * kTileRows ? 2 : 4) * threads;
  parallel_for(ceil_div(job.num_rows, kRowBlock) * num_runs, [&](int64_t task) {
    const int64_t row = task / num_runs * kRowBlock;
    multiply_run(p, Run(p.m, task % num_runs, num_runs), row, std::min(job.num_rows, row + kRowBlock));
  });
}

}  // namespace

// A task prepares its own rows, since all jobs' rows together could take gigabytes.
void multiply_each(const std::vector<Job>& jobs) {
  std::vector<Job> blocks;
  for (const Job& job : jobs)
    for (int64_t row = 0; row < job.num_rows; row += kRowBlock) {
      Job& block = blocks.emplace_back(job);
      block.num_rows = std::min(kRowBlock, job.num_rows - row);
      block.out += row * job.out_stride;
      if (job.rows) block.rows += row;
      else block.x += row * job.x_stride;
    }
  const int64_t num_blocks = blocks.size();
  if (num_blocks == 0) return;
  const int64_t threads = num_threads(), num_runs = threads == 1 ? 1 : ceil_div(6 * threads, num_blocks);
  parallel_for(num_blocks * num_runs, [&](int64_t task) {
    const Job& job = blocks[task % num_blocks];
    const Run run(*job.matrix, task / num_blocks, num_runs);
    if (run.first == run.last) return;
    with_product(job, [&](const auto& p) {
      for (int64_t row = 0; row < job.num_rows; ++row) prepare_row(p, row, inputs_of(job, row));
      multiply_run(p, run, 0, job.num_rows);
    });
  });
}

EXPORT int64_t panel_columns() { return kPanelColumns; }
EXPORT int64_t int8_pack() { return kWeightPack<int8_t>; }

// The arguments from `weights` on are a `Matrix`.
EXPORT void linear(const float* x, float* out, int64_t num_rows, int64_t out_stride, const void* weights,
                   const float* scales, const float* bias, const Coding* coding, const int32_t* input_order,
                   int64_t num_columns, int64_t depth, int64_t group_size, Dtype dtype) {
  const Matrix m{weights, scales, bias, coding, input_order, num_columns, depth, group_size, dtype};
  const Job job{&m, x, depth, nullptr, num_rows, out, out_stride};
  with_product(job, [&](const auto& p) { multiply_one(p, job); });
}
CAPTURABLE(linear)

// A row of `x` has `num_heads` heads of `head_size`, and each has its own matrix.
EXPORT void linear_by_head(const float* x, const Matrix* matrices, float* out, int64_t num_rows,
                           int64_t num_heads, int64_t head_size) {
  const int64_t width = matrices->num_columns;
  std::vector<Job> jobs;
  for (int64_t h = 0; h < num_heads; ++h)
    jobs.push_back({matrices + h, x + h * head_size, num_heads * head_size, nullptr, num_rows, out + h * width,
                    num_heads * width});
  multiply_each(jobs);
}
CAPTURABLE(linear_by_head)

// Unpacks the rows of W that `token_ids` names.
EXPORT void embed(const int32_t* token_ids, const void* weights, const float* scales, float* out,
                  int64_t num_rows, int64_t depth, Dtype dtype) {
  with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kWidth = kWeightPack<T>;
    const auto* table = static_cast<const T*>(weights);
    parallel_rows(num_rows, depth, [&](int64_t row) {
      const int64_t panel = token_ids[row] / kPanelColumns, column = token_ids[row] % kPanelColumns;
      const T* from = table + panel * round_up(depth, kWidth) * kPanelColumns + column * kWidth;
      const float scale = scales ? scales[token_ids[row]] : 1;
      for (int64_t k = 0; k < depth; ++k)
        out[row * depth + k] = scale * widen_one(from[(k - k % kWidth) * kPanelColumns + k % kWidth]);
    });
  });
}
CAPTURABLE(embed)

// The same for a matrix of codes.
EXPORT void embed_codes(const int32_t* token_ids, const void* weights, const Coding* coding, float* out,
                        int64_t num_rows, int64_t depth) {
  const Matrix m{weights, nullptr, nullptr, coding, nullptr, 0, depth, coding->scales.span, Dtype::kFloat32};
  parallel_rows(num_rows, depth * 4, [&](int64_t row) { dequantize_row(m, token_ids[row], out + row * depth); });
}
CAPTURABLE(embed_codes)
