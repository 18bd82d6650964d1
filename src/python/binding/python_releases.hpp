// The deferred releases that drop Python references: where they wait, and who runs them.
#pragma once

#include <atomic>

#include "core/base/deferred_release.hpp"
#include "python/binding/free_threading.hpp"

namespace devbuf::python {

// With a GIL, all such releases wait on deferred::python. Without one, threads would contend for
// that list, so what a call from Python drops waits on its thread's own list until the call ends.
struct own_releases {
  release_list list;
  bool collecting = false;
};
inline constinit thread_local own_releases this_thread;

// How many threads are running deferred::python. It is counted only on free-threaded Python, where
// a wait must not return while another thread is still dropping what it has retired.
inline constinit std::atomic<int> release_runners{0};

// While it lives, this thread's own list is used or not, as `collecting` says. Whoever turns it on
// must call run_deferred() before the end.
class release_scope : immovable {
 public:
  explicit release_scope(bool collecting) noexcept
      : outer_(free_threaded && std::exchange(this_thread.collecting, collecting)) {}
  ~release_scope() {
    if constexpr (free_threaded) this_thread.collecting = outer_;
  }

 private:
  bool outer_;
};

// Any thread may call, with or without the GIL.
inline void defer_python_release(deferred_release& item) noexcept {
  if (free_threaded && this_thread.collecting) return this_thread.list.push(item);
  deferred::python.add(item);
}

[[gnu::always_inline]] inline bool python_releases_pending() noexcept {
  return deferred::python.pending() ||
         (free_threaded && (this_thread.list.pending() || release_runners != 0));
}

// Needs the GIL, and keeps any exception that is set.
void run_python_releases() noexcept;

// Whether this thread is inside run_python_releases().
bool in_python_release() noexcept;

}  // namespace devbuf::python
