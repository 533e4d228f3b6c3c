// A small pool for loops that last microseconds.
//
// Each thread starts on its own run of tasks, so it streams adjacent memory, then steals from the far end of the
// others'. The caller therefore never waits for a thread that the system has not scheduled, which is what
// ruins a barrier when the HTTP server shares the cores. Workers spin briefly between loops, then sleep.
#pragma once

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "simd.h"

namespace kiln {

constexpr int kMaxThreads = 256;

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

inline long native_thread_id() {
#if defined(__linux__)
  return syscall(SYS_gettid);
#else
  return -1;
#endif
}

class Pool {
 public:
  static inline std::atomic<int> threads{1};

  static Pool& instance() {
    // Threads do not survive a fork, so a child starts a pool of its own.
    [[maybe_unused]] static int once = (current_ = new Pool, pthread_atfork(nullptr, nullptr, [] { current_ = new Pool; }));
    return *current_;
  }

  template <class Body>
  void run(Index tasks, const Body& body) {
    int width = int(std::min<Index>(threads, tasks));
    std::unique_lock<std::mutex> in_use(in_use_, std::defer_lock);
    if (width < 2 || !in_use.try_lock()) {
      for (Index task = 0; task < tasks; ++task) body(task);
      return;
    }
    start_workers(width);
    body_ = &body;
    invoke_ = [](const void* body, Index task) { (*static_cast<const Body*>(body))(task); };
    unfinished_ = tasks;
    width_ = width;
    for (int i = 0; i < width; ++i) runs_[i].bounds = std::uint64_t(tasks * i / width) << 32 | tasks * (i + 1) / width;
    ++generation_;
    if (sleepers_ > 0) {
      { std::lock_guard<std::mutex> in_step_with_sleepers(sleep_); }
      wake_.notify_all();
    }
    drain(0);
    for (int spins = 0; unfinished_ > 0; ++spins) spins < 2000 ? relax() : std::this_thread::yield();
    if (out_of_memory_.exchange(false)) throw std::bad_alloc();
  }

  // The operating system's ids of the workers, so that they can be bound to cores. Empty where it has none.
  std::vector<long> worker_ids() {
    std::lock_guard<std::mutex> in_use(in_use_);
    start_workers(threads);
    return ids_;
  }

 private:
  void start_workers(int width) {
    for (; started_ < width; ++started_) {
      std::atomic<long> id{0};
      std::thread([this, self = started_, &id] {
        id = native_thread_id();
        serve(self);
      }).detach();
      while (id == 0) std::this_thread::yield();
      if (id > 0) ids_.push_back(id);
    }
  }

  struct alignas(128) Run {
    std::atomic<std::uint64_t> bounds{0};  // first task << 32 | one past the last
  };

  // The loop cannot end while a claimed task is unfinished, so body_ is read only after a claim.
  void drain(int self) {
    Index finished = 0;
    for (int step = 0, width = width_; self < width && step < width; ++step) {
      auto& bounds = runs_[(self + step) % width].bounds;
      for (std::uint64_t seen = bounds; (seen >> 32) < (seen & 0xFFFFFFFF); seen = bounds) {
        if (!bounds.compare_exchange_weak(seen, step == 0 ? seen + (1ull << 32) : seen - 1)) continue;
        try {
          invoke_(body_, step == 0 ? seen >> 32 : (seen & 0xFFFFFFFF) - 1);
        } catch (const std::bad_alloc&) {
          out_of_memory_ = true;
        }
        ++finished;
      }
    }
    if (finished) unfinished_ -= finished;
  }

  void serve(int self) {
    for (std::uint64_t seen = 0;;) {
      auto give_up = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
      while (generation_ == seen && std::chrono::steady_clock::now() < give_up) relax();
      if (generation_ == seen) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        wake_.wait(lock, [&] { return generation_ != seen; });
        --sleepers_;
      }
      seen = generation_;
      drain(self);
    }
  }

  static inline Pool* current_ = nullptr;  // never freed: workers outlive static destructors
  Run runs_[kMaxThreads];
  alignas(128) std::atomic<std::uint64_t> generation_{0};
  std::atomic<int> width_{0}, sleepers_{0};
  const void* body_ = nullptr;
  void (*invoke_)(const void*, Index) = nullptr;
  alignas(128) std::atomic<Index> unfinished_{0};
  std::atomic<bool> out_of_memory_{false};
  int started_ = 1;
  std::vector<long> ids_;
  std::mutex in_use_, sleep_;
  std::condition_variable wake_;
};

template <class Body>
void parallel_for(Index tasks, const Body& body) {
  Pool::instance().run(tasks, body);
}

// Rows go out in equal batches of up to about 8,000 values: less is not worth another core's cache misses.
template <class Body>
void for_each_row(Index rows, Index row_length, const Body& body) {
  const Index needed = ceil_div(rows * row_length, 8192);
  const Index tasks = std::min(rows, needed > Pool::threads ? round_up(needed, Pool::threads) : std::max<Index>(needed, 1));
  parallel_for(tasks, [&](Index task) {
    for (Index row = rows * task / tasks, end = rows * (task + 1) / tasks; row < end; ++row) body(row);
  });
}

// Working memory that is kept between calls. Declare it thread_local.
template <class T>
class Scratch {
 public:
  T* reserve(Index count) {
    Index lines = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines > capacity_) {
      lines_.reset(new Line[lines]);
      capacity_ = lines;
    }
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  Index capacity_ = 0;
};

}  // namespace kiln
