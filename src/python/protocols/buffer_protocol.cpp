#include "python/protocols/buffer_protocol.hpp"

#include "core/array/struct_format.hpp"
#include "core/base/error.hpp"

namespace devbuf::python {

void import_buffer(PyObject* object, const type_hints& hints, imported& out) {
  intrusive_ptr<held_export> owner = held_export::make();
  Py_buffer& got = owner->buffer;
  if (park_on_exit([&] {
        return PyObject_GetBuffer(object, &got, buffer_flags::strides | buffer_flags::format);
      }) != 0) {
    got.obj = nullptr;
    throw python_error{};
  }
  if (!got.obj) owner->object = ref::borrow(object);
  if (got.ndim < 0 || std::cmp_greater(got.ndim, most_dimensions) || got.itemsize < 0 ||
      got.suboffsets) {
    fail(failure::buffer, "the exporter gave ndim ", got.ndim, " and itemsize ", got.itemsize,
         got.suboffsets ? ", with suboffsets" : "");
  }
  view& array = out.array;
  array.data = address_of(got.buf);
  array.readonly = got.readonly != 0;
  array.type = parse_struct_format(got.format, static_cast<std::size_t>(got.itemsize));
  array.untyped = hints.byte_container && array.type == dtype{};
  if (got.shape) {
    array.shape.assign(got.shape, got.shape + got.ndim);
    if (got.strides) array.strides.assign(got.strides, got.strides + got.ndim);
  } else if (got.ndim != 0) {
    array.shape.push_back(got.len / std::max<Py_ssize_t>(got.itemsize, 1));
  }
  array.measure();
  out.owner = std::move(owner);
}

}  // namespace devbuf::python
