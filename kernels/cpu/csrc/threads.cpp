#include "threads.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

namespace {

// Long enough to bridge the Python between two steps; short enough that an idle worker sleeps.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// About what it takes a worker and a router to pass a step's tokens on.
constexpr auto kYieldTime = std::chrono::microseconds(600);

// Waits a few microseconds for `is_done`, and then offers the core to whoever else wants it.
template <class Condition>
void spin(Condition is_done) {
  for (int i = 0; i < 200; ++i) {
    if (is_done()) return;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
  std::this_thread::yield();
}

class Pool {
 public:
  int64_t size() const { return size_; }

  void resize(int64_t size) {
    std::lock_guard<std::mutex> no_job(job_mutex_);
    size_ = size;
    for (int64_t id = helpers_.size() + 1; id < size; ++id)  // the caller is thread 0
      helpers_.emplace_back([this, id] { help(id); });
  }

  void yield_core() { should_yield_ = is_pinned_.load(); }

#if defined(__linux__)
  void pin(int64_t id, int64_t core) {
    is_pinned_ = true;
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    pthread_setaffinity_np(id ? helpers_[id - 1].native_handle() : pthread_self(), sizeof cores, &cores);
  }
#else
  void pin(int64_t, int64_t) {}
#endif

  void run(int64_t count, void (*run)(const void*, int64_t), const void* context) {
    std::unique_lock<std::mutex> job(job_mutex_, std::defer_lock);
    if (count <= 1 || size_ == 1 || !job.try_lock()) {
      for (int64_t i = 0; i < count; ++i) run(context, i);
      return;
    }
    run_ = run;
    context_ = context;
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    if (num_asleep_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_mutex_);
      wake_.notify_all();
    }
    work();
    while (unfinished_ > 0) spin([&] { return unfinished_ == 0; });
  }

 private:
  // The job's fields are read only under a claimed task, so they cannot change meanwhile.
  void work() {
    for (int64_t left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      run_(context_, count_ - left);
      --unfinished_;
      left = unclaimed_;
    }
  }

  void help(int64_t id) {
    const auto has_work = [&] { return unclaimed_ > 0 && id < size_; };
    while (true) {
      const auto sleep_time = std::chrono::steady_clock::now() + kSpinTime;
      while (!has_work() && std::chrono::steady_clock::now() < sleep_time) spin(has_work);
      if (!has_work()) {
        std::unique_lock<std::mutex> lock(sleep_mutex_);
        ++num_asleep_;
        wake_.wait(lock, has_work);
        --num_asleep_;
      }
      if (id == 1 && should_yield_.exchange(false)) std::this_thread::sleep_for(kYieldTime);
      work();
    }
  }

  std::mutex job_mutex_, sleep_mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> helpers_;
  std::atomic<int64_t> size_{1}, num_asleep_{0}, unclaimed_{0}, unfinished_{0};
  std::atomic<bool> is_pinned_{false}, should_yield_{false};
  void (*run_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;
};

Pool& pool = *new Pool;  // never destroyed: its threads outlive static destructors

}  // namespace

int64_t num_threads() { return pool.size(); }

void yield_core() { pool.yield_core(); }

void run_tasks(int64_t count, void (*run)(const void*, int64_t), const void* context) {
  pool.run(count, run, context);
}

EXPORT void set_num_threads(int64_t count) { pool.resize(count); }

EXPORT void pin_thread(int64_t id, int64_t core) { pool.pin(id, core); }
