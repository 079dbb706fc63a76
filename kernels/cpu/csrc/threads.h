// The kernels' thread pool. A task's result never depends on the thread that runs it.
#pragma once

#include <algorithm>
#include <cstdint>

int64_t num_threads();  // that have a core now, which may change at any time
void run_tasks(int64_t count, void (*run)(const void* context, int64_t index), const void* context);

// Calls `task(i)` for each i below `count`, in any order, and returns when all have ended.
template <class Task>
void parallel_for(int64_t count, const Task& task) {
  const auto run = [](const void* context, int64_t i) { (*static_cast<const Task*>(context))(i); };
  run_tasks(count, run, &task);
}

// Calls `task(row)` for each row, in runs that are long enough to be worth a thread.
template <class Task>
void parallel_rows(int64_t num_rows, int64_t row_size, const Task& task) {
  const int64_t run = std::max<int64_t>(1, 16384 / std::max<int64_t>(1, row_size));
  parallel_for((num_rows + run - 1) / run, [&](int64_t i) {
    for (int64_t row = i * run; row < std::min(num_rows, (i + 1) * run); ++row) task(row);
  });
}
