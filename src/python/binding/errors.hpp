// The boundary at which C++ errors become Python exceptions.
#pragma once

#include <exception>

#include "core/base/error.hpp"
#include "python/binding/gil.hpp"
#include "python/binding/state.hpp"

namespace devbuf::python {

void add_exceptions(PyObject* module);

// Sets the Python exception that matches `problem`.
void raise(state& module, const error& problem);

// raise() for the C++ exception being handled. The message starts with `operation`.
void raise_current(state& module, const char* operation) noexcept;

// The exception that raise_current() would set, as an object for a Future.
ref exception_from(state& module, const char* operation, const std::exception_ptr& problem);

// Says where the exception being handled arose, such as "piece 3 of srcs", and throws it on.
// Another library's exception gets this as a note and as `piece`, and keeps its message.
[[noreturn]] void rethrow_at(const char* list, std::size_t index);

[[noreturn]] void refuse_type(const char* what, const char* expected, PyObject* got);

// Every call from Python runs its body here. It turns exceptions into Python's, and runs the
// deferred releases on the way out.
template <class Result, class Body>
[[gnu::always_inline]] inline Result entry(state& module, const char* operation, Result on_error,
                                           Body body) noexcept {
  note_leaving_python();
  const release_scope releases(true);
  Result result = on_error;
  try {
    result = body();
  } catch (...) {
    raise_current(module, operation);
  }
  run_deferred();
  note_entering_python();
  return result;
}

// For a body that returns anything with a to_python(), or nothing.
template <class Body>
[[gnu::always_inline]] inline PyObject* entry(state& module, const char* operation,
                                              Body body) noexcept {
  return entry<PyObject*>(module, operation, nullptr, [&] {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return none().release();
    } else {
      return to_python(body()).release();
    }
  });
}

}  // namespace devbuf::python
