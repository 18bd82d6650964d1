// The list of streams that have work pending, and the reaper: the background thread that sweeps the
// list, so that holds are released even if the program never waits.
#pragma once

#include <atomic>

#include "core/base/intrusive_list.hpp"
#include "core/base/process.hpp"
#include "core/base/small_vector.hpp"
#include "core/stream/failed_work.hpp"

namespace devbuf {

// What the list needs from a stream. Any thread may call, without the GIL.
class pending_work : public ref_counted, public list_node<pending_work> {
 public:
  // Whether there is nothing to wait for, release or report. Both are called under the list's lock,
  // so they must not call the driver. Only the second takes the stream's own lock.
  virtual bool idle() const noexcept = 0;
  virtual bool idle_under_lock() noexcept = 0;

  // Retires the holds whose work is over.
  virtual void collect() noexcept = 0;

  bool enlisted() const noexcept { return enlisted_.load(std::memory_order_relaxed); }

 private:
  friend class busy_streams;

  // `listed_` is true while the stream is in the list, whose lock guards it. `enlisted_` is the
  // lock-free copy that calls check. It stays false if the reaper failed to start, so that the next
  // call tries again.
  bool listed_ = false;
  std::atomic<bool> enlisted_{false};
};

// Any thread may call. `lock_` guards the list.
class busy_streams {
 public:
  // False only if nothing is queued anywhere, and no failure waits to be raised. The GIL may be
  // held.
  static bool any() noexcept { return (!list_.empty() && !all_idle()) || failed_work::any(); }

  // Whether the list is empty. A stream stays in it for a while after it has become idle.
  static bool empty() noexcept { return list_.empty(); }

  // Call this after giving a stream holds or a job. The list keeps it alive until it is idle.
  static void enlist(pending_work& busy) noexcept;

  // The streams that are not idle now.
  static small_vector<intrusive_ptr<pending_work>, 16> snapshot();

  // Retires finished holds on every stream.
  static void collect() noexcept;

  // The same, and then takes the idle streams off the list.
  static void sweep() noexcept;

  // In a forked child: empties the list without touching the parent's work.
  static void forget() noexcept;

 private:
  static bool all_idle() noexcept;

  static constinit inline spin_lock lock_;
  static constinit inline intrusive_list<pending_work> list_;
};

// The jobs that have yet to write to a file. Unlike other queued work, they matter after exit.
struct queued_file_writes {
  std::atomic<std::size_t> count{0};
  std::atomic<bool> closed{false};    // the process is ending, and waits for no further ones
  std::atomic<bool> finished{false};  // it has also printed the failures so far

  // Counts one more, unless it is too late for that.
  bool try_add() noexcept {
    ++count;
    if (!closed) return true;
    --count;
    return false;
  }
};

// Not zero while a call without a stream that has raised may still have work on a GPU.
inline constinit std::atomic<std::size_t> interrupted_calls{0};

namespace reaper {

// Takes the GIL and runs deferred::python. It is set when the module is imported.
inline void (*run_python_releases)() = nullptr;

// Call this when there is a hold or a deferred release that nobody else may come back for. The
// reaper starts on first need, and then sweeps ten times a second until nothing is left. Returns
// false if the system refused the thread; the next call tries again.
bool wake() noexcept;

// Has deferred::blocking run soon, on a thread of its own, since those releases can take any time.
void start_blocking_releases() noexcept;

// Call this as the process ends, without the GIL. It lets queued writes to files finish, and prints
// the failures that nobody has been told of. Later writes are finished within their calls.
void finish_file_writes() noexcept;

// The same at interpreter exit. Afterwards no thread of devbuf's calls Python.
void stop() noexcept;

// In a forked child: drops the parent's queued work and deferred releases without touching them.
void after_fork() noexcept;

}  // namespace reaper
}  // namespace devbuf
