// The standing pools of threads that copy host memory, read and write files, and run queued jobs.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "core/base/intrusive_list.hpp"
#include "core/base/waiting.hpp"

namespace devbuf {

class worker_pool;

// There are two pools. The one for copying has a thread for each core, and never waits for a disk.
// The one for files grows with demand, so that a slow disk holds up only the transfers that use it.
enum class thread_pool : std::uint8_t { copying, files };

// Something that one worker runs from start to end.
class task : public list_node<task> {
 public:
  virtual void run() noexcept = 0;

 protected:
  ~task() = default;
};

// A parallel loop over numbered *grains* of work, which the calling thread shares with idle
// workers. The caller releases grains as they become ready, and each is claimed with an atomic
// counter, so there is no lock. The destructor drops the unclaimed grains and waits for the running
// ones.
class task_group : public list_node<task_group>, immovable {
 public:
  // `work(grain)` must not throw. At most `helpers` workers join in.
  template <class Work>
  task_group(const Work& work, std::size_t helpers, thread_pool from = thread_pool::copying)
      : which_(from), work_(&work), call_([](const void* erased, std::size_t grain) {
          (*static_cast<const Work*>(erased))(grain);
        }) {
    if (helpers != 0) ask_for(helpers);
  }
  ~task_group();

  // Raises the number of workers that may join in.
  void ask_for(std::size_t helpers) noexcept;

  // Whether the grains may never be run unless the caller helps.
  bool short_handed() const noexcept;

  // Makes the grains below `end` available.
  void release(std::size_t end) noexcept;

  // Runs one available grain on this thread. False if there is none.
  bool help() noexcept;

  // A thread's task groups that have helpers form a stack, and `outer` is an earlier innermost().
  // Pausing the groups above it waits for their running grains, and starts no others. A paused
  // group must be resumed or destroyed.
  static const task_group* innermost() noexcept;
  static void pause_within(const task_group* outer) noexcept;
  static void resume_within(const task_group* outer) noexcept;

 private:
  friend class worker_pool;
  bool wants_help() const noexcept;

  const thread_pool which_;
  task_group* outer_ = nullptr;
  std::size_t released_before_pause_ = 0;
  const void* work_;
  void (*call_)(const void*, std::size_t);
  std::atomic<std::size_t> helpers_{0};
  std::atomic<std::size_t> active_{0};
  alignas(64) std::atomic<std::size_t> claimed_{0};
  std::atomic<std::size_t> released_{0};
};

namespace workers {

// host/thread_count.cpp defines both. count_threads() gives DEVBUF_THREADS, or else what affinity
// and the cgroup's quota allow, up to 16. prepare_thread() names a new worker and gives it the
// batch scheduling policy, so that on waking it does not preempt the thread that woke it.
std::size_t count_threads();
void prepare_thread(const char* name);

// The number of threads that share one large copy, the caller included.
std::size_t threads();

// The grain size, and the number of workers that help, for a copy of `bytes`.
std::size_t grain_for(std::size_t bytes);
std::size_t helpers_for(std::size_t bytes);

// Makes sure that a worker exists, so that post() cannot fail.
void start(thread_pool which);

// Has a worker run the task. It does not wait for other work, so a driver callback may call it.
void post(task& work, thread_pool which) noexcept;

// Whether any posted task has yet to end.
bool busy(thread_pool which) noexcept;

}  // namespace workers

// Calls `work(begin, end)` over [0, bytes), on the workers too if that pays.
template <class Work>
void parallel_for(std::size_t bytes, std::size_t grain, cancel_token& stop, const Work& work) {
  if (bytes <= grain) return work(0, bytes);
  const auto one = [&](std::size_t i) {
    const std::size_t begin = i * grain;
    work(begin, bytes - begin < grain ? bytes : begin + grain);
  };
  task_group group(one, workers::helpers_for(bytes));
  group.release((bytes + grain - 1) / grain);
  while (group.help()) stop.poll();
}

template <class Work>
void parallel_for(std::size_t bytes, cancel_token& stop, const Work& work) {
  parallel_for(bytes, workers::grain_for(bytes), stop, work);
}

}  // namespace devbuf
