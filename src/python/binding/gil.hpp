// Giving up the GIL, and the clean-up that is done on the way back to Python.
#pragma once

#include <chrono>

#include "core/base/memory_owner.hpp"
#include "core/base/waiting.hpp"
#include "python/binding/python_releases.hpp"
#include "python/binding/ref.hpp"

namespace devbuf::python {

// Protects a call from the Python code that runs in the middle of it: signal handlers, and progress
// callbacks.
class interlude_guard {
 public:
  // pause() is called without the GIL. The other two have the GIL, and may throw to end the call.
  virtual void pause() noexcept = 0;
  virtual void before_python() = 0;
  virtual void resume() = 0;  // not called if the Python code raised

 protected:
  ~interlude_guard() = default;
};

// Releases this thread's GIL for as long as it lives. As a cancel token on the main thread, it
// takes the GIL back now and then to run signal handlers, and throws if one raises.
class released_gil final : public cancel_token, immovable {
 public:
  explicit released_gil(interlude_guard* guard) noexcept : thread_(release()), guard_(guard) {}
  ~released_gil() { retake(); }

  void poll() override;

  // Takes the GIL back for one call, which may throw.
  template <class Work>
  void with_gil(const Work& work) {
    if (guard_) guard_->pause();
    retake();
    try {
      if (guard_) guard_->before_python();
      work();
      if (guard_) guard_->resume();
    } catch (...) {
      thread_ = release();
      throw;
    }
    thread_ = release();
  }

 private:
  static PyThreadState* release() noexcept {
    note_entering_python();
    return PyEval_SaveThread();
  }

  void retake() noexcept {
    park_on_exit([this] {
      PyEval_RestoreThread(thread_);
      return 0;
    });
  }

  // This thread may wait for long, so what it drops meanwhile goes on the common list.
  release_scope releases_{false};
  PyThreadState* thread_;
  interlude_guard* guard_;
  std::chrono::steady_clock::time_point next_check_;
};

// Returns `work(cancel token)`, which must not touch Python objects.
template <class Work>
[[gnu::always_inline]] inline decltype(auto) without_gil(const Work& work,
                                                         interlude_guard* guard = nullptr) {
  released_gil released(guard);
  return work(released);
}

// Whether this thread may run the releases that can block, or must leave them to the background.
enum class unpinning : bool { later, now };

// Runs the deferred releases that have piled up. Those that can block go to the background unless
// `when` allows them. The GIL must be held. Any exception that is set stays set.
void run_deferred_now(unpinning when) noexcept;

[[gnu::always_inline]] inline void run_deferred(unpinning when = unpinning::later) noexcept {
  if (python_releases_pending() || deferred::driver.pending() || deferred::blocking.pending())
    run_deferred_now(when);
}

// Drops the reference. If that was the last, this thread runs the releases that follow from it,
// even those that can block, unless it is on an event loop or within a Python release.
void release_promptly(intrusive_ptr<memory_owner> owner) noexcept;

// Drops the user's reference to memory on that device, and then runs the deferred releases.
[[gnu::always_inline]] inline void give_up(intrusive_ptr<memory_owner>&& owner, int ordinal,
                                           unpinning when) noexcept {
  // Nobody waits for memory that only goes back to an allocator, so that is spared the cost.
  if (when == unpinning::now && owner && owner->use_count() == 1 && !owner->allocated_on(ordinal))
    release_promptly(std::move(owner));
  else
    owner = {};
  run_deferred(when);
}

// Whether this thread holds the GIL of a running interpreter. In doubt it says no.
bool has_gil() noexcept;

// Call this with the GIL when the interpreter is exiting. Any thread but the main one is then a
// daemon that Python is about to stop, so this stops it now.
void park_if_daemon() noexcept;

// Has the deferred releases run soon. Any thread may call, with or without the GIL, even after
// Python has gone.
void run_deferred_soon() noexcept;

}  // namespace devbuf::python
