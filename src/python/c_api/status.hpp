// The boundary at which C++ errors become statuses, and the checks of what C passes in.
#pragma once

#include <devbuf/devbuf.h>

#include "core/base/error.hpp"
#include "core/plan/observer.hpp"

namespace devbuf::python::c_api {

// Writes the exception being handled to `out`, which may be null, and returns its status.
devbuf_status report_current(const char* operation, devbuf_error* out) noexcept;

// Turns the caller's struct back into an error, which borrows the driver's name from it.
error to_error(const devbuf_error& given);

// Every entry that does not need the GIL runs its body here, so that no exception reaches C.
template <class Body>
[[gnu::always_inline]] inline devbuf_status c_entry(const char* operation, devbuf_error* out,
                                                    Body body) noexcept {
  if (out && out->size < sizeof *out) [[unlikely]]
    return DEVBUF_VALUE_ERROR;  // raise_error() explains it
  try {
    body();
    return DEVBUF_OK;
  } catch (...) {
    return report_current(operation, out);
  }
}

// c_entry() for an entry that moves bytes, which profiles and traces record.
template <class Body>
[[gnu::always_inline]] inline devbuf_status operation_entry(const char* operation,
                                                            devbuf_error* out, Body body) noexcept {
  const observed_call observed(operation);
  return c_entry(operation, out, body);
}

template <class T>
[[gnu::always_inline]] inline T& required(T* pointer, const char* name) {
  if (!pointer) [[unlikely]]
    fail(failure::value, name, " is null");
  return *pointer;
}

// Checks a struct that starts with its own size. No struct has grown yet, so none may be shorter.
template <class T>
[[gnu::always_inline]] inline T& sized(T* pointer, const char* name) {
  if (required(pointer, name).size < sizeof(T)) [[unlikely]] {
    fail(failure::value, name, " gives its size as ", pointer->size, ", but that struct has ",
         sizeof(T), " bytes; initialise it as devbuf.h says");
  }
  return *pointer;
}

[[gnu::always_inline]] inline std::size_t not_negative(std::ptrdiff_t value, const char* name) {
  if (value < 0) [[unlikely]]
    fail(failure::value, name, " cannot be negative, but is ", value);
  return static_cast<std::size_t>(value);
}

}  // namespace devbuf::python::c_api
