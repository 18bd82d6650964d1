#include "core/stream/reaper.hpp"

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <thread>

#include "core/base/deferred_release.hpp"
#include "core/base/workers.hpp"
#include "core/stream/busy_streams.hpp"

namespace devbuf::reaper {
namespace {

using namespace std::chrono_literals;

struct state {
  std::mutex mutex;
  std::condition_variable changed;
  std::thread thread;
  bool wanted = false;
  std::atomic<bool> unblocking{false};  // the thread for deferred::blocking is running
};

bool anything_left() noexcept { return !busy_streams::empty() || deferred::any_pending(); }

void serve(state& self) {
  constexpr auto tick = 100ms;
  std::unique_lock guard(self.mutex);
  while (true) {
    self.changed.wait(guard, [&] { return self.wanted || process_exiting; });
    if (self.changed.wait_for(guard, tick, [] { return process_exiting.load(); })) return;
    self.wanted = false;
    guard.unlock();
    busy_streams::sweep();
    if (deferred::python.pending()) run_python_releases();
    deferred::driver.run();
    start_blocking_releases();
    guard.lock();
    self.wanted = self.wanted || anything_left();
  }
}

// A stalled GPU must not hold up exit for longer than this.
constexpr auto patience_at_exit = 2s;

void wait_for_file_writes(const std::atomic<std::size_t>& left) noexcept {
  for (auto progress = std::chrono::steady_clock::now(); left != 0;) {
    std::this_thread::sleep_for(100us);
    const auto now = std::chrono::steady_clock::now();
    if (workers::busy(thread_pool::files)) progress = now;
    if (now - progress < patience_at_exit) continue;
    std::fputs(
        "devbuf: exiting with writes to files that their streams have not reached; close "
        "or flush the Buffer first\n",
        stderr);
    return;
  }
}

}  // namespace

bool wake() noexcept {
  state& self = per_process<state>();
  const std::scoped_lock guard(self.mutex);
  if (process_exiting) return true;
  if (!std::exchange(self.wanted, true)) self.changed.notify_one();
  try {
    if (!self.thread.joinable()) self.thread = std::thread(serve, std::ref(self));
  } catch (const std::exception&) {
    return false;  // waits still release holds
  }
  return true;
}

void start_blocking_releases() noexcept {
  if (!deferred::blocking.pending() || process_exiting) return;
  wake();
  state& self = per_process<state>();
  if (self.unblocking.exchange(true)) return;
  try {
    std::thread([&self] {
      while (deferred::blocking.pending() && !process_exiting) deferred::blocking.run();
      wake();
      self.unblocking = false;
    }).detach();
  } catch (const std::exception&) {
    self.unblocking = false;
  }
}

void finish_file_writes() noexcept {
  auto& writes = per_process<queued_file_writes>();
  writes.closed = true;
  wait_for_file_writes(writes.count);
  writes.finished = true;
  failed_work::print_unreported();
}

void stop() noexcept {
  finish_file_writes();
  state& self = per_process<state>();
  {
    const std::scoped_lock guard(self.mutex);
    process_exiting = true;
    self.changed.notify_one();
  }
  if (self.thread.joinable()) self.thread.join();
  // A thread inside the driver could crash as it unloads.
  const auto deadline = std::chrono::steady_clock::now() + patience_at_exit;
  while ((self.unblocking || workers::busy(thread_pool::copying) ||
          workers::busy(thread_pool::files)) &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(100us);
  }
}

void after_fork() noexcept {
  ++process_generation;
  busy_streams::forget();
  failed_work::after_fork();
  deferred::driver.forget();
  deferred::blocking.forget();
}

}  // namespace devbuf::reaper
