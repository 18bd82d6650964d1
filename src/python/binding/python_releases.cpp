#include "python/binding/python_releases.hpp"

#include "python/binding/ref.hpp"

namespace devbuf::python {
namespace {

// How many Python releases this thread is inside.
constinit thread_local int releasing = 0;

void run_common_list(bool nested) noexcept {
  if (nested) return deferred::python.run_new();
  deferred::python.run_all();
}

void run_both_lists(bool nested) noexcept {
  do {
    this_thread.list.run();
    if (!deferred::python.pending() && release_runners == 0) continue;
    // A guard needs a Python object to lock, and Ellipsis is one that never dies. Like the GIL, the
    // lock is given up by a destructor that blocks.
    const object_guard guard(Py_Ellipsis);
    ++release_runners;
    run_common_list(nested);
    --release_runners;
  } while (this_thread.list.pending());
}

}  // namespace

void run_python_releases() noexcept {
  // Each link in a chain of exports would nest once more. The level above runs what is left.
  constexpr int deepest = 16;
  if (releasing == deepest) return;
  const bool raising = PyErr_Occurred() != nullptr;
  saved_exception current = raising ? saved_exception::fetch() : saved_exception();
  const bool nested = releasing++ != 0;
  if (free_threaded) {
    run_both_lists(nested);
  } else {
    run_common_list(nested);
  }
  --releasing;
  if (raising) current.restore();
}

bool in_python_release() noexcept { return releasing != 0; }

}  // namespace devbuf::python
