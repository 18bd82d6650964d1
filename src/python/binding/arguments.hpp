// Matches a call's arguments to a signature, and reads integers, without making any object.
#pragma once

#include <array>
#include <span>

#include "python/binding/errors.hpp"
#include "python/binding/signature.hpp"

namespace devbuf::python {

// A signature without its size in the type, for the functions that are not templates.
struct parameter_list {
  std::span<const word> names;
  std::size_t required;
  std::size_t positional;
};

// These put a call's arguments into `out`, in the order of the parameters, or throw a TypeError.
// bind_vector() takes a vectorcall's arguments, and bind_tuple() a tuple and a dict.
void bind_vector(state& module, const parameter_list& parameters, PyObject* const* args,
                 Py_ssize_t count, PyObject* keywords, PyObject** out);
void bind_tuple(state& module, const parameter_list& parameters, PyObject* args, PyObject* keywords,
                PyObject** out);

template <std::size_t Count>
[[gnu::always_inline]] inline std::array<PyObject*, Count> bind(state& module,
                                                                const signature<Count>& wanted,
                                                                PyObject* const* args,
                                                                Py_ssize_t count,
                                                                PyObject* keywords) {
  std::array<PyObject*, Count> out{};
  if constexpr (Count != 0) {
    // The usual call: positional arguments, and perhaps the last parameter by name.
    const auto given = static_cast<std::size_t>(count);
    if (given >= wanted.required && given <= wanted.positional &&
        (!keywords || (given < Count && Py_SIZE(keywords) == 1 &&
                       PyTuple_GetItem(keywords, 0) == module[wanted.parameters.back()]))) {
      for (std::size_t i = 0; i < Count; ++i) out[i] = i < given ? args[i] : Py_None;
      if (keywords) out.back() = args[given];
      return out;
    }
  }
  bind_vector(module, {wanted.parameters, wanted.required, wanted.positional}, args, count,
              keywords, out.data());
  return out;
}

// These read any object with __index__. `what` names it in errors, and `too_large` is the kind of
// error for a number beyond 64 bits.
std::ptrdiff_t to_ssize(PyObject* object, const char* what, failure too_large = failure::overflow);
std::size_t to_size(PyObject* object, const char* what);
std::uintptr_t to_address(PyObject* object, const char* what);

// What a slice selects from `length` items.
struct selection {
  Py_ssize_t start = 0;
  Py_ssize_t step = 1;
  Py_ssize_t count = 1;
};
selection read_slice(PyObject* slice, Py_ssize_t length);

void check_pickle_version(PyObject* version, int known);

// Reads a tuple or list of at most 64 integers.
void read_dimensions(PyObject* object, const char* what, ssize_array& out);

}  // namespace devbuf::python
