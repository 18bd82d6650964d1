#include "python/binding/arguments.hpp"

#include <algorithm>

#include "core/plan/checks.hpp"

namespace devbuf::python {
namespace {

void check_positional(const parameter_list& parameters, Py_ssize_t count) {
  if (std::cmp_greater(count, parameters.positional)) {
    fail(failure::type, "takes at most ", parameters.positional, " positional arguments, not ",
         count);
  }
}

void bind_keyword(state& module, const parameter_list& parameters, PyObject* key, PyObject* value,
                  PyObject** out) {
  const auto& names = parameters.names;
  auto match = std::ranges::find_if(names, [&](word name) { return module[name] == key; });
  if (match == names.end()) {
    match = std::ranges::find_if(names,
                                 [&](word name) { return text_of(module[name]) == text_of(key); });
  }
  if (match == names.end()) fail(failure::type, "unexpected keyword argument '", text_of(key), "'");
  PyObject*& slot = out[match - names.begin()];
  if (slot) fail(failure::type, "argument '", text_of(key), "' was given twice");
  slot = value;
}

void fill_defaults(state& module, const parameter_list& parameters, PyObject** out) {
  for (std::size_t i = 0; i < parameters.names.size(); ++i) {
    if (out[i]) continue;
    if (i < parameters.required) {
      fail(failure::type, "missing argument '", text_of(module[parameters.names[i]]), "'");
    }
    out[i] = Py_None;
  }
}

ref as_integer(PyObject* object, const char* what) {
  if (PyLong_CheckExact(object)) return ref::borrow(object);
  if (!PyIndex_Check(object)) refuse_type(what, "an integer", object);
  return steal_from([&] { return PyNumber_Index(object); });
}

}  // namespace

void bind_vector(state& module, const parameter_list& parameters, PyObject* const* args,
                 Py_ssize_t count, PyObject* keywords, PyObject** out) {
  check_positional(parameters, count);
  std::copy_n(args, count, out);
  for (Py_ssize_t i = 0; keywords && i < Py_SIZE(keywords); ++i) {
    bind_keyword(module, parameters, PyTuple_GetItem(keywords, i), args[count + i], out);
  }
  fill_defaults(module, parameters, out);
}

void bind_tuple(state& module, const parameter_list& parameters, PyObject* args, PyObject* keywords,
                PyObject** out) {
  check_positional(parameters, Py_SIZE(args));
  for (Py_ssize_t i = 0; i < Py_SIZE(args); ++i) out[i] = PyTuple_GetItem(args, i);
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; keywords && PyDict_Next(keywords, &at, &key, &value) != 0;) {
    bind_keyword(module, parameters, key, value, out);
  }
  fill_defaults(module, parameters, out);
}

std::ptrdiff_t to_ssize(PyObject* object, const char* what, failure too_large) {
  const ref converted = PyLong_CheckExact(object) ? ref() : as_integer(object, what);
  int overflow = 0;
  const long value = PyLong_AsLongAndOverflow(converted ? converted.get() : object, &overflow);
  if (overflow != 0) fail(too_large, what, " does not fit in 64 bits");
  return value;
}

std::size_t to_size(PyObject* object, const char* what) {
  const std::ptrdiff_t value = to_ssize(object, what);
  if (value < 0) fail(failure::value, what, " cannot be negative, but is ", value);
  return static_cast<std::size_t>(value);
}

// An address must fit in a signed integer: the upper half of the address space is the kernel's.
std::uintptr_t to_address(PyObject* object, const char* what) {
  if (PyBool_Check(object)) refuse_type(what, "an integer", object);
  return to_size(object, what);
}

selection read_slice(PyObject* slice, Py_ssize_t length) {
  selection chosen;
  Py_ssize_t stop = 0;
  check(park_on_exit([&] { return PySlice_Unpack(slice, &chosen.start, &stop, &chosen.step); }));
  chosen.count = PySlice_AdjustIndices(length, &chosen.start, &stop, chosen.step);
  return chosen;
}

void check_pickle_version(PyObject* version, int known) {
  if (const auto found = to_ssize(version, "the pickle's version"); found != known) {
    fail(failure::value, "the pickle has format version ", found, ", and this devbuf reads ", known,
         "; upgrade devbuf");
  }
}

void read_dimensions(PyObject* object, const char* what, ssize_array& out) {
  if (!PySequence_Check(object) || PyUnicode_Check(object) || PyBytes_Check(object)) {
    refuse_type(what, "a tuple of integers", object);
  }
  const bool is_tuple = PyTuple_CheckExact(object);
  const Py_ssize_t count =
      is_tuple ? Py_SIZE(object) : park_on_exit([&] { return PySequence_Size(object); });
  if (count < 0) throw python_error{};
  check_dimension_count(static_cast<std::size_t>(count), what);
  for (Py_ssize_t i = 0; i < count; ++i) {
    const ref item = is_tuple ? ref::borrow(PyTuple_GetItem(object, i))
                              : steal_from([&] { return PySequence_GetItem(object, i); });
    out.push_back(to_ssize(item.get(), what, failure::value));
  }
}

}  // namespace devbuf::python
