// What stands in for the GIL on free-threaded Python. With a GIL, all of it compiles to nothing.
//
// Without one, to "hold the GIL" means to have a thread state attached, which excludes nobody.
#pragma once

#include "core/base/ref_counted.hpp"
#include "python/binding/abi.hpp"

#if defined(Py_GIL_DISABLED) && defined(__SANITIZE_THREAD__)
#include <sanitizer/tsan_interface.h>
#endif

namespace devbuf::python {

#ifdef Py_GIL_DISABLED
inline constexpr bool free_threaded = true;
#else
inline constexpr bool free_threaded = false;
#endif

// ThreadSanitizer cannot see the locks and queues inside an uninstrumented Python. These two tell
// it that Python may order this thread with others here. It still reports any two accesses that
// have no such place between them.
#if defined(Py_GIL_DISABLED) && defined(__SANITIZE_THREAD__)
inline constinit char inside_python = 0;
inline void note_entering_python() noexcept { __tsan_release(&inside_python); }
inline void note_leaving_python() noexcept { __tsan_acquire(&inside_python); }
#else
inline void note_entering_python() noexcept {}
inline void note_leaving_python() noexcept {}
#endif

// Every object gives back a reference to its class when it is freed, and without a GIL the threads
// would fight over that one count. An immortal class is not counted. Call this on the thread that
// made the class.
inline void stop_counting_references([[maybe_unused]] PyObject* type) noexcept {
#ifdef Py_GIL_DISABLED
  Py_SET_REFCNT(type, PY_SSIZE_T_MAX);
#endif
}

// Locks one Python object, by a critical section. Like the GIL, the lock is given up whenever the
// thread releases the GIL or waits for another guard. So guards cannot deadlock, and what was read
// before a call into Python, or before an inner guard, must be read again after it.
class object_guard : immovable {
 public:
#ifdef Py_GIL_DISABLED
  // Null locks nothing.
  explicit object_guard(PyObject* object) noexcept : locked_(object != nullptr) {
    if (!locked_) return;
    note_entering_python();
    PyCriticalSection_Begin(&section_, object);
    note_leaving_python();
  }
  ~object_guard() {
    if (!locked_) return;
    note_entering_python();
    PyCriticalSection_End(&section_);
    note_leaving_python();
  }

 private:
  bool locked_;
  PyCriticalSection section_;
#else
  explicit object_guard(PyObject* /*object*/) noexcept {}
#endif
};

}  // namespace devbuf::python
