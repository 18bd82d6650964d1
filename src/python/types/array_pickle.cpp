// An Array's stored form, which docs/reference/formats.md states.
#include "core/plan/checks.hpp"
#include "python/types/arrays.hpp"
#include "python/types/buffers.hpp"

namespace devbuf::python {

ref stored_type(const view& array) {
  return array.untyped ? none() : to_python(dtype_name(array.type));
}

void read_layout(view& array, PyObject* type, PyObject* shape, PyObject* strides) {
  if (type != Py_None && !PyUnicode_Check(type)) refuse_type("the dtype", "a str or None", type);
  array.untyped = type == Py_None;
  array.type = array.untyped ? dtype{} : dtype_named(text_of(type));
  array.shape.clear();
  read_dimensions(shape, "shape", array.shape);
  read_strides(array, strides);
}

ref reduce_array(array_object& self, PyObject* protocol) {
  ref data = pickled_bytes(self, protocol);
  return tuple_of(attribute((*self.module)[cls::array].get(), "_load"),
                  tuple_of(memory_pickle_version, pickled_header(self),
                           tuple_of(stored_type(self.array), self.array.shape), std::move(data)));
}

ref load_array(class_state owner_class, PyObject* version, PyObject* header, PyObject* layout,
               PyObject* data) {
  check_pickle_version(version, memory_pickle_version);
  if (!PyTuple_Check(layout) || Py_SIZE(layout) != 2) fail(failure::value, "the pickle is damaged");
  const ref loaded = load_buffer(owner_class, version, header, data);
  auto& bytes = as<buffer_object>(loaded.get());
  auto made = derive_array(bytes);
  read_layout(made->array, PyTuple_GetItem(layout, 0), PyTuple_GetItem(layout, 1), Py_None);
  if (made->array.nbytes != bytes.array.nbytes) {
    fail(failure::value, "the pickle's shape needs ", made->array.nbytes, " bytes, but it has ",
         bytes.array.nbytes);
  }
  return made;
}

}  // namespace devbuf::python
