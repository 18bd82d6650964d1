#include "python/binding/gil.hpp"

#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/base/tuning.hpp"
#include "core/stream/reaper.hpp"

namespace devbuf::python {
namespace {

// Python runs signal handlers and pending calls only on the main thread.
bool on_main_thread() noexcept { return syscall(SYS_gettid) == getpid(); }

bool on_event_loop() noexcept {
  saved_exception current = saved_exception::fetch();
  bool running = false;
  try {
    const ref asyncio = loaded_module("asyncio");
    running = asyncio && call(attribute(asyncio.get(), "_get_running_loop").get()).get() != Py_None;
  } catch (const python_error&) {
    PyErr_Clear();
  }
  current.restore();
  return running;
}

// A Python release may drop a pinned Buffer, which usually unpins at once. But the release may be
// part of a wait, and a wait must never unpin.
bool may_block_here() noexcept { return !in_python_release() && !on_event_loop(); }

// The first run only finds exported memory to be idle, and the second frees it.
void run_driver_releases(release_list& list) noexcept {
  list.run();
  list.run();
}

}  // namespace

void released_gil::poll() {
  const std::chrono::microseconds interval(tuning.signal_interval_us);
  const auto now = std::chrono::steady_clock::now();
  if (now < next_check_) return;
  const bool first = next_check_ == decltype(next_check_)();
  next_check_ = now + interval;
  if (first || !on_main_thread()) return;
  with_gil([] { check(PyErr_CheckSignals()); });
}

void run_deferred_now(unpinning when) noexcept {
  if (python_releases_pending()) run_python_releases();
  // At exit the driver's objects are leaked.
  if (process_exiting || (!deferred::driver.pending() && !deferred::blocking.pending())) return;
  const bool may_block = when == unpinning::now && may_block_here();
  without_gil([&](cancel_token&) {
    run_driver_releases(deferred::driver);
    if (may_block) {
      deferred::blocking.run();
    } else {
      reaper::start_blocking_releases();
    }
    if (deferred::driver.pending() || deferred::blocking.pending()) reaper::wake();
  });
  if (python_releases_pending()) run_python_releases();
}

void release_promptly(intrusive_ptr<memory_owner> owner) noexcept {
  private_releases own;
  {
    const release_diversion diversion(own);
    owner = {};
  }
  if (!own.driver.pending() && !own.blocking.pending()) return;
  if (!process_exiting && may_block_here()) {
    without_gil([&](cancel_token&) {
      {
        const release_diversion diversion(own);
        run_driver_releases(own.driver);
      }
      own.blocking.run();
    });
  }
  own.driver.move_to(deferred::driver);
  own.blocking.move_to(deferred::blocking);
}

bool has_gil() noexcept {
  // Every CPython exports one of these, though the limited API has neither. PyGILState_Check would
  // not do: once there has been a subinterpreter, it always says yes.
  using getter = PyThreadState* (*)();
  static constinit std::atomic<getter> current{nullptr};
  for (const char* name : {"PyThreadState_GetUnchecked", "_PyThreadState_UncheckedGet"}) {
    if (!current) current = reinterpret_cast<getter>(dlsym(RTLD_DEFAULT, name));
  }
  if (!current || process_exiting || Py_IsInitialized() == 0) return false;
  const PyThreadState* const ours = PyGILState_GetThisThreadState();
  return ours && ours == current.load()();
}

void park_if_daemon() noexcept {
  if (on_main_thread()) return;
  PyEval_SaveThread();
  park_thread();
}

void run_deferred_soon() noexcept {
  static constinit std::atomic<bool> scheduled{false};
  if (process_exiting || !deferred::any_pending()) return;
  const auto run = [](void*) {
    scheduled = false;
    run_deferred();
    return 0;
  };
  const bool prompt = on_main_thread() && Py_IsInitialized() != 0;
  if (prompt && !scheduled.exchange(true) && Py_AddPendingCall(run, nullptr) != 0)
    scheduled = false;
  reaper::wake();  // the main thread may not run Python again for a long time
}

}  // namespace devbuf::python
