#include "threads.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "simd.h"

namespace {

constexpr int64_t kMostThreads = 1024;  // as in the settings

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

using Word = std::atomic<int64_t>;

struct Helper {
  std::thread thread;
  std::mutex mutex;
  std::condition_variable wake;
  std::atomic<bool> is_asleep{false};
  std::atomic<const Word*> user{nullptr};  // on another worker's core, that core's entry in the table
};

class Pool {
 public:
  int64_t num_threads() const {
    int64_t count = 1;  // the caller is thread 0
    for (int64_t id = 1; id < size_; ++id) count += has_core(id);
    return count;
  }

  void resize(int64_t size) {
    std::lock_guard<std::mutex> no_job(job_mutex_);
    size_ = size;
    for (Helper& helper : helpers_) helper.user = nullptr;
    for (int64_t id = 1; id < size; ++id)
      if (!helpers_[id].thread.joinable()) helpers_[id].thread = std::thread([this, id] { help(id); });
  }

  void borrow(int64_t id, const Word* user, int64_t worker) {
    worker_ = worker;
    helpers_[id].user = user;
  }

  void yield_core() { should_yield_ = is_pinned_.load(); }

#if defined(__linux__)
  void pin(int64_t id, int64_t core) {
    is_pinned_ = true;
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    pthread_setaffinity_np(id ? helpers_[id].thread.native_handle() : pthread_self(), sizeof cores, &cores);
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
    for (int64_t id = 1; id < size_; ++id)
      if (Helper& helper = helpers_[id]; helper.is_asleep && has_core(id)) {
        std::lock_guard<std::mutex> lock(helper.mutex);
        helper.wake.notify_one();
      }
    work(0);
    while (unfinished_ > 0) spin([&] { return unfinished_ == 0; });
  }

 private:
  bool has_core(int64_t id) const {
    const Word* user = helpers_[id].user;
    return id < size_ && (!user || *user == worker_);
  }

  // The job's fields are read only under a claimed task, so they cannot change meanwhile.
  void work(int64_t id) {
    for (int64_t left = unclaimed_; left > 0 && has_core(id);) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      run_(context_, count_ - left);
      --unfinished_;
      left = unclaimed_;
    }
  }

  void help(int64_t id) {
    Helper& self = helpers_[id];
    const auto has_work = [&] { return unclaimed_ > 0 && has_core(id); };
    while (true) {
      const auto sleep_time = std::chrono::steady_clock::now() + kSpinTime;
      while (!has_work() && has_core(id) && std::chrono::steady_clock::now() < sleep_time) spin(has_work);
      if (!has_work()) {
        std::unique_lock<std::mutex> lock(self.mutex);
        self.is_asleep = true;
        // Once it is woken it spins again, even if it is too late for this job.
        if (!has_work()) self.wake.wait(lock);
        self.is_asleep = false;
      }
      if (id == 1 && should_yield_.exchange(false)) std::this_thread::sleep_for(kYieldTime);
      work(id);
    }
  }

  std::mutex job_mutex_;
  Helper helpers_[kMostThreads];
  Word size_{1}, worker_{0};
  std::atomic<bool> is_pinned_{false}, should_yield_{false};
  alignas(64) Word unclaimed_{0};
  Word unfinished_{0};
  void (*run_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;
};

Pool& pool = *new Pool;  // never destroyed: its threads outlive static destructors

}  // namespace

int64_t num_threads() { return pool.num_threads(); }

void run_tasks(int64_t count, void (*run)(const void*, int64_t), const void* context) {
  pool.run(count, run, context);
}

EXPORT void set_num_threads(int64_t count) { pool.resize(count); }

EXPORT void pin_thread(int64_t id, int64_t core) { pool.pin(id, core); }

// From now on, the thread takes a task only while `*user` is `worker`. See cluster/lending.py.
EXPORT void borrow_core(int64_t id, const Word* user, int64_t worker) { pool.borrow(id, user, worker); }

EXPORT int64_t count_working_threads() { return num_threads(); }

// When all cores are pinned, one thread sleeps at the start of the next step, so that the server can
// send the last tokens. Otherwise that would preempt a thread inside a task, and hold up all others.
EXPORT void yield_core() { pool.yield_core(); }
