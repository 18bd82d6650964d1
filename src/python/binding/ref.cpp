#include "python/binding/ref.hpp"

#include <unistd.h>

namespace devbuf::python {
namespace {

ref unless_missing(PyObject* found) {
  if (found || !PyErr_ExceptionMatches(PyExc_AttributeError)) return steal(found);
  PyErr_Clear();
  return {};
}

}  // namespace

void park_thread() noexcept {
  while (true) pause();
}

ref to_python(std::string_view text) {
  return steal(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

ref to_python(const ssize_array& values) {
  ref tuple = steal(PyTuple_New(static_cast<Py_ssize_t>(values.size())));
  Py_ssize_t i = 0;
  for (const auto value : values) PyTuple_SetItem(tuple.get(), i++, to_python(value).release());
  return tuple;
}

ref attribute(PyObject* object, PyObject* name) {
  return steal_from([&] { return PyObject_GetAttr(object, name); });
}

ref attribute(PyObject* object, const char* name) {
  return attribute(object, steal(PyUnicode_InternFromString(name)).get());
}

ref optional_attribute(PyObject* object, PyObject* name) {
  return unless_missing(park_on_exit([&] { return PyObject_GetAttr(object, name); }));
}

ref optional_attribute(PyObject* object, const char* name) {
  return optional_attribute(object, steal(PyUnicode_InternFromString(name)).get());
}

ref list_item(PyObject* list, Py_ssize_t index) noexcept {
  const object_guard guard(list);
  return ref::borrow(index < Py_SIZE(list) ? PyList_GetItem(list, index) : nullptr);
}

ref dict_item(PyObject* dict, PyObject* key) noexcept {
  const object_guard guard(dict);
  return ref::borrow(PyDict_GetItem(dict, key));
}

ref loaded_class(const char* module_name, const char* class_name) {
  const ref module = loaded_module(module_name);
  return module ? optional_attribute(module.get(), class_name) : ref();
}

ref loaded_module(const char* name) noexcept {
  PyObject* const modules = PySys_GetObject("modules");
  const object_guard guard(modules);
  return ref::borrow(modules && PyDict_Check(modules) ? PyDict_GetItemString(modules, name)
                                                      : nullptr);
}

bool is_true(PyObject* object) {
  return check(park_on_exit([&] { return PyObject_IsTrue(object); })) != 0;
}

std::string_view text_of(PyObject* text) {
  Py_ssize_t size = 0;
  const char* const data = PyUnicode_AsUTF8AndSize(text, &size);
  if (!data) throw python_error{};
  return {data, static_cast<std::size_t>(size)};
}

std::string str_of(PyObject* object) {
  return std::string(text_of(steal_from([&] { return PyObject_Str(object); }).get()));
}

std::string type_name(PyObject* object) {
  return str_of(attribute(reinterpret_cast<PyObject*>(Py_TYPE(object)), "__name__").get());
}

saved_exception saved_exception::fetch() noexcept {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  saved_exception saved;
  saved.type_ = ref::adopt(type);
  saved.value_ = ref::adopt(value);
  saved.traceback_ = ref::adopt(traceback);
  return saved;
}

ref saved_exception::instance() {
  PyObject* type = type_.release();
  PyObject* value = value_.release();
  PyObject* traceback = traceback_.release();
  PyErr_NormalizeException(&type, &value, &traceback);
  type_ = ref::adopt(type);
  value_ = ref::adopt(value);
  traceback_ = ref::adopt(traceback);
  return value_;
}

}  // namespace devbuf::python
