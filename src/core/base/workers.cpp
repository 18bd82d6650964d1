#include "core/base/workers.hpp"

#include <algorithm>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/base/error.hpp"
#include "core/base/process.hpp"
#include "core/base/tuning.hpp"

namespace devbuf {

namespace {
struct thread_count {
  std::atomic<std::size_t> value{0};  // 0 until it is first needed
};
}  // namespace

// The workers start on first need and never end. Any thread may call. `lock_` guards the two lists,
// and `sleep_mutex_` the starting and waking of threads. `notifications_` counts announcements, so
// that a worker can tell whether it has missed one.
class worker_pool : immovable {
 public:
  explicit worker_pool(thread_pool which) noexcept : which_(which) {}

  // Returns how many workers run. With fewer than were wanted, transfers are only slower.
  std::size_t start() noexcept {
    if (started_ < wanted()) {
      const std::scoped_lock guard(sleep_mutex_);
      try {
        for (; started_ < wanted(); ++started_) std::thread([this] { serve(); }).detach();
      } catch (const std::exception&) {
        was_refused_ = true;
      }
    }
    return started_;
  }

  // Adds to the demand for workers until release(), and starts any that are missing.
  void reserve(std::size_t count) noexcept {
    demand_ += count;
    start();
  }
  void release(std::size_t count) noexcept { demand_ -= count; }
  bool overbooked() const noexcept {
    return started_ < demand_ && (was_refused_ || started_ == bounds::file_threads);
  }

  void post(task& work) noexcept {
    ++unfinished_;
    if (which_ == thread_pool::files) reserve(1);
    {
      const std::scoped_lock guard(lock_);
      tasks_.push_back(work);
    }
    announce();
  }

  bool busy() const noexcept { return unfinished_ != 0; }

  void add(task_group& group) noexcept {
    const std::scoped_lock guard(lock_);
    groups_.push_front(group);
  }

  void remove(task_group& group) noexcept {
    const std::scoped_lock guard(lock_);
    groups_.remove(group);
  }

  // Wakes one sleeper, which wakes the next ones, so the caller pays for at most one system call.
  void announce() noexcept {
    ++notifications_;
    wake_one();
  }

 private:
  // Whoever asks for copying workers has already had workers::threads() read the setting.
  std::size_t wanted() const noexcept {
    if (which_ == thread_pool::files)
      return std::clamp<std::size_t>(demand_, 1, bounds::file_threads);
    return std::max<std::size_t>(per_process<thread_count>().value, 2) - 1;
  }

  void wake_one() noexcept {
    if (sleepers_ == 0) return;
    const std::scoped_lock guard(sleep_mutex_);
    wake_.notify_one();
  }

  [[noreturn]] void serve() noexcept {
    workers::prepare_thread(which_ == thread_pool::files ? "devbuf files" : "devbuf worker");
    while (true) {
      const unsigned seen = notifications_;
      if (!run_task() && !join_group()) await_notification(seen);
    }
  }

  bool run_task() noexcept {
    std::unique_lock guard(lock_);
    task* const work = tasks_.pop_front();
    if (!work) return false;
    guard.unlock();
    work->run();
    if (which_ == thread_pool::files) release(1);
    --unfinished_;
    return true;
  }

  bool join_group() noexcept {
    std::unique_lock guard(lock_);
    task_group* group = nullptr;
    for (task_group& each : groups_) {
      if (!group && each.wants_help()) group = &each;
    }
    if (!group) return false;
    ++group->active_;
    guard.unlock();
    for (int i = 0; i < 2 && group->wants_help(); ++i) wake_one();
    // Leave when a task comes: only a worker can run that, whereas a group still has its caller.
    while (tasks_.empty() && group->help()) {
    }
    --group->active_;
    return true;
  }

  void await_notification(unsigned seen) noexcept {
    // Spin before sleeping, for long enough to bridge the gap between two chunks or two calls.
    const auto bedtime = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
    while (std::chrono::steady_clock::now() < bedtime) {
      for (int i = 0; i < 64; ++i) {
        if (notifications_.load(std::memory_order_relaxed) != seen) return;
        relax_cpu();
      }
      std::this_thread::yield();
    }
    std::unique_lock guard(sleep_mutex_);
    ++sleepers_;
    wake_.wait(guard, [&] { return notifications_ != seen; });
    --sleepers_;
  }

  const thread_pool which_;
  spin_lock lock_;
  intrusive_list<task_group> groups_;
  intrusive_list<task> tasks_;
  std::atomic<std::size_t> unfinished_{0};
  std::atomic<std::size_t> demand_{0};
  std::atomic<bool> was_refused_{false};  // the system has refused to start a thread
  std::atomic<std::size_t> started_{0};

  alignas(64) std::atomic<unsigned> notifications_{0};
  std::atomic<unsigned> sleepers_{0};
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

namespace {

template <thread_pool Which>
struct pool_for : worker_pool {
  pool_for() noexcept : worker_pool(Which) {}
};

constinit thread_local task_group* innermost_group = nullptr;

worker_pool& pool(thread_pool which) noexcept {
  if (which == thread_pool::files) return per_process<pool_for<thread_pool::files>>();
  return per_process<pool_for<thread_pool::copying>>();
}

}  // namespace

void task_group::ask_for(std::size_t helpers) noexcept {
  const std::size_t before = helpers_;
  if (helpers <= before) return;
  pool(which_).reserve(helpers - before);
  helpers_ = helpers;
  if (before != 0) return;
  outer_ = std::exchange(innermost_group, this);
  pool(which_).add(*this);
}

bool task_group::short_handed() const noexcept {
  return helpers_ == 0 || pool(which_).overbooked();
}

task_group::~task_group() {
  if (helpers_ == 0) return;
  released_ = 0;
  pool(which_).remove(*this);
  wait_until(never_cancel, [&] { return active_ == 0; });
  pool(which_).release(helpers_);
  innermost_group = outer_;
}

const task_group* task_group::innermost() noexcept { return innermost_group; }

void task_group::pause_within(const task_group* outer) noexcept {
  for (task_group* each = innermost_group; each != outer; each = each->outer_) {
    // Taking the group off the pool's list makes sure that a joining worker has been counted.
    pool(each->which_).remove(*each);
    each->released_before_pause_ = each->released_.exchange(0);
    pool(each->which_).add(*each);
    wait_until(never_cancel, [&] { return each->active_ == 0; });
  }
}

void task_group::resume_within(const task_group* outer) noexcept {
  for (task_group* each = innermost_group; each != outer; each = each->outer_)
    each->release(each->released_before_pause_);
}

bool task_group::wants_help() const noexcept { return active_ < helpers_ && claimed_ < released_; }

void task_group::release(std::size_t end) noexcept {
  released_ = end;
  if (wants_help()) pool(which_).announce();
}

bool task_group::help() noexcept {
  std::size_t grain = claimed_.load(std::memory_order_relaxed);
  do {
    if (grain >= released_.load(std::memory_order_acquire)) return false;
  } while (!claimed_.compare_exchange_weak(grain, grain + 1, std::memory_order_relaxed));
  call_(work_, grain);
  return true;
}

namespace workers {

std::size_t threads() {
  std::atomic<std::size_t>& known = per_process<thread_count>().value;
  if (known.load(std::memory_order_relaxed) == 0) known = count_threads();
  return known.load(std::memory_order_relaxed);
}

std::size_t grain_for(std::size_t bytes) {
  return std::clamp(std::bit_floor(bytes / tuning.grains_wanted), tuning.grain_min,
                    tuning.grain_max);
}

std::size_t helpers_for(std::size_t bytes) {
  if (bytes < tuning.threaded_min) return 0;
  // A short copy after a pause is over before sleeping workers could help. A series of them is not.
  static constinit thread_local std::chrono::steady_clock::time_point last_copy;
  const auto now = std::chrono::steady_clock::now();
  const bool after_pause = now - std::exchange(last_copy, now) > std::chrono::milliseconds(5);
  if (after_pause && bytes / tuning.waking_factor < tuning.threaded_min) return 0;
  return std::min(threads() - 1, bytes / tuning.grain_min);
}

void start(thread_pool which) {
  threads();
  // The pool stops at the first refusal, which must not cost a job all the other threads too.
  if (pool(which).start() == 0 && pool(which).start() == 0)
    fail(failure::runtime, "the system refused to start a worker thread");
}

void post(task& work, thread_pool which) noexcept { pool(which).post(work); }

bool busy(thread_pool which) noexcept { return pool(which).busy(); }

}  // namespace workers
}  // namespace devbuf
