// The reaper: the background thread that sweeps the busy streams, so that holds are released even
// if the program never waits. It also ends devbuf's background work at exit and after a fork.
#pragma once

#include <atomic>
#include <cstddef>

namespace devbuf {

// The jobs that have yet to write to a file. Unlike other queued work, they matter after exit.
struct queued_file_writes {
  std::atomic<std::size_t> count{0};
  std::atomic<bool> closed{false};    // the process is ending, and waits for no further ones
  std::atomic<bool> finished{false};  // the process has also printed the failures so far

  bool try_add() noexcept {
    ++count;
    if (!closed) return true;
    --count;
    return false;
  }
};

namespace reaper {

// A hook, set when the module is imported, that takes the GIL and runs deferred::python.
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

// Call this at interpreter exit. It calls finish_file_writes(); then no thread of ours calls
// Python.
void stop() noexcept;

// In a forked child: drops the parent's queued work and deferred releases without touching them.
void after_fork() noexcept;

}  // namespace reaper
}  // namespace devbuf
