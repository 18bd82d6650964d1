// Owned references, and the calls into Python that make them. All of this needs the GIL.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

#include "core/base/ref_counted.hpp"
#include "core/base/small_vector.hpp"
#include "python/binding/free_threading.hpp"

namespace devbuf::python {

// Thrown when a Python exception is already set.
struct python_error {};

// At exit, Python before 3.14 ends a daemon thread that wants the GIL by unwinding its stack. That
// would run our destructors without the GIL. So every call that can give up the GIL goes through
// park_on_exit(), which stops the unwinding and puts the thread to sleep for good. `call` must not
// throw.
[[noreturn]] void park_thread() noexcept;

template <class Call>
[[gnu::always_inline]] inline auto park_on_exit(Call call) {
  struct parking : immovable {
    bool unwinding = true;
    ~parking() {
      if (unwinding) park_thread();
    }
  } guard;
  note_entering_python();
  const auto result = call();
  note_leaving_python();
  guard.unwinding = false;
  return result;
}

[[gnu::always_inline]] inline void decref(PyObject* object) noexcept {
  if (!object) return;
  park_on_exit([object] {
    Py_DECREF(object);
    return 0;
  });
}

// Owns one reference to a Python object, or is null.
class ref {
 public:
  ref() noexcept = default;
  ref(const ref& other) noexcept : object_(other.object_) { Py_XINCREF(object_); }
  ref(ref&& other) noexcept : object_(other.release()) {}
  [[gnu::always_inline]] ~ref() { decref(object_); }
  ref& operator=(ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }

  // adopt() takes over the caller's reference, and borrow() adds one. Both accept null.
  static ref adopt(PyObject* object) noexcept {
    ref result;
    result.object_ = object;
    return result;
  }
  static ref borrow(PyObject* object) noexcept {
    Py_XINCREF(object);
    return adopt(object);
  }

  PyObject* get() const noexcept { return object_; }
  PyObject* release() noexcept { return std::exchange(object_, nullptr); }
  explicit operator bool() const noexcept { return object_ != nullptr; }

 private:
  PyObject* object_ = nullptr;
};

// Takes the result of a Python call, which failed if it is null.
inline ref steal(PyObject* object) {
  if (!object) throw python_error{};
  return ref::adopt(object);
}

template <class Call>
[[gnu::always_inline]] inline ref steal_from(Call call) {
  return steal(park_on_exit(call));
}

inline int check(int status) {
  if (status < 0) throw python_error{};
  return status;
}

// A new reference to None, True or the like. Newer headers skip the increment because these are
// immortal there, which would be wrong on an older Python. Py_IncRef suits whichever is running.
inline ref singleton(PyObject* object) noexcept {
  Py_IncRef(object);
  return ref::adopt(object);
}

inline ref none() noexcept { return singleton(Py_None); }

inline ref to_python(bool value) noexcept { return singleton(value ? Py_True : Py_False); }
inline ref to_python(std::size_t value) { return steal(PyLong_FromSize_t(value)); }
inline ref to_python(std::ptrdiff_t value) { return steal(PyLong_FromSsize_t(value)); }
inline ref to_python(int value) { return steal(PyLong_FromLong(value)); }
inline ref to_python(double value) { return steal(PyFloat_FromDouble(value)); }
inline ref to_python(ref value) noexcept { return value; }
ref to_python(std::string_view text);
inline ref to_python(const char* text) { return to_python(std::string_view(text)); }
ref to_python(const ssize_array& values);  // a tuple

template <class... Items>
ref tuple_of(Items&&... items) {
  return steal(PyTuple_Pack(sizeof...(items), to_python(std::forward<Items>(items)).get()...));
}

template <class Value>
void set_item(const ref& dict, const char* key, Value&& value) {
  check(PyDict_SetItemString(dict.get(), key, to_python(std::forward<Value>(value)).get()));
}

ref attribute(PyObject* object, PyObject* name);
ref attribute(PyObject* object, const char* name);
// Null if there is none.
ref optional_attribute(PyObject* object, PyObject* name);
ref optional_attribute(PyObject* object, const char* name);

template <class... Args>
ref call(PyObject* function, Args... args) {
  return steal_from([&] { return PyObject_CallFunctionObjArgs(function, args..., nullptr); });
}

template <class Name, class... Args>
ref call_method(PyObject* object, Name name, Args... args) {
  return call(attribute(object, name).get(), args...);
}

// Null if the list has no such index, as can happen once other code has run.
ref list_item(PyObject* list, Py_ssize_t index) noexcept;
// Null if there is none.
ref dict_item(PyObject* dict, PyObject* key) noexcept;

// The module, or its class, if it has been imported already, and otherwise null.
ref loaded_module(const char* name) noexcept;
ref loaded_class(const char* module_name, const char* class_name);

bool is_true(PyObject* object);
// The result lives as long as the str.
std::string_view text_of(PyObject* text);
std::string str_of(PyObject* object);
std::string type_name(PyObject* object);

// Holds the current exception aside. Unless it is restored, it is dropped.
class saved_exception {
 public:
  static saved_exception fetch() noexcept;
  void restore() noexcept {
    PyErr_Restore(type_.release(), value_.release(), traceback_.release());
  }
  ref instance();
  explicit operator bool() const noexcept { return static_cast<bool>(type_); }

 private:
  ref type_;
  ref value_;
  ref traceback_;
};

}  // namespace devbuf::python
