// A Buffer's stored form, which docs/reference/formats.md states.
#include "python/ops/operand.hpp"
#include "python/ops/operations.hpp"
#include "python/types/buffers.hpp"

namespace devbuf::python {
namespace {

// A Buffer over the bytes in C order that the host can reach. It is a copy only if it has to be.
ref on_host(memory_object& self) {
  state& module = *self.module;
  if (self.array.kind != memory_kind::device && self.array.c_contiguous)
    return wrap_buffer({module}, self.object());
  ref bytes = allocate_buffer(module, self.array.nbytes, Py_None,
                              to_python(kind_name(memory_kind::pageable)).get());
  copy(module, bytes.get(), self.object(), Py_None, Py_None);
  return bytes;
}

ref allocate_stored(state& module, std::size_t size, PyObject* device_name, PyObject* kind) {
  try {
    return allocate_buffer(module, size, device_name, kind);
  } catch (error& problem) {
    problem.prefix(concat("the pickle is of ", str_of(kind), " memory on ", str_of(device_name)));
    throw;
  }
}

}  // namespace

ref pickled_header(memory_object& self) {
  const view& array = self.array;
  return tuple_of(array.nbytes, device_label(array.ordinal), kind_name(array.kind), array.readonly);
}

ref pickled_bytes(memory_object& self, PyObject* protocol) {
  self.locate_gpu();
  self.check_has_address(failure::type);
  if (to_ssize(protocol, "protocol") < 5) return bytes_of(self);
  const ref pickle = steal_from([] { return PyImport_ImportModule("pickle"); });
  return call(attribute(pickle.get(), "PickleBuffer").get(), on_host(self).get());
}

ref reduce_buffer(buffer_object& self, PyObject* protocol) {
  ref data = pickled_bytes(self, protocol);
  return tuple_of(attribute((*self.module)[cls::buffer].get(), "_load"),
                  tuple_of(memory_pickle_version, pickled_header(self), std::move(data)));
}

ref load_buffer(class_state owner_class, PyObject* version, PyObject* header, PyObject* data) {
  state& module = owner_class.module;
  check_pickle_version(version, memory_pickle_version);
  const auto field = [&](Py_ssize_t i) { return PyTuple_GetItem(header, i); };
  if (!PyTuple_Check(header) || Py_SIZE(header) != 4 || !PyUnicode_Check(field(1)) ||
      !PyUnicode_Check(field(2)) || !PyBool_Check(field(3))) {
    fail(failure::value, "the pickle is damaged");
  }
  const std::size_t size = to_size(field(0), "the pickle's size");
  const bool readonly = field(3) == Py_True;
  ref result = wrap_buffer(owner_class, data);
  const view& given = as<buffer_object>(result.get()).array;
  if (given.nbytes != size) {
    fail(failure::value, "the pickle is of ", size, " bytes, but its data has ", given.nbytes);
  }
  const bool usable_as_it_is = text_of(field(2)) == kind_name(memory_kind::pageable) &&
                               given.ordinal == cpu_ordinal && (readonly || !given.readonly);
  if (!usable_as_it_is) {
    const ref stored = std::exchange(result, allocate_stored(module, size, field(1), field(2)));
    copy(module, result.get(), stored.get(), Py_None, Py_None);
  }
  as<buffer_object>(result.get()).array.readonly = readonly;
  return result;
}

}  // namespace devbuf::python
