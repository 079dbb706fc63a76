// The kernels' thread pool. A task's result never depends on the thread that runs it.
#pragma once

#include <algorithm>
#include <cstdint>

int64_t num_threads();
void run_tasks(int64_t count, void (*run)(const void* context, int64_t index), const void* context);

// When all cores are pinned, one thread sleeps at the start of a step so that the server can send
// the previous tokens. Otherwise that would preempt a thread inside a task, and hold up all others.
void yield_core();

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
