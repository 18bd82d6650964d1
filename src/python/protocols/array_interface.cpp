#include "python/protocols/array_interface.hpp"

#include "python/binding/arguments.hpp"
#include "python/protocols/dtypes.hpp"

namespace devbuf::python {
namespace {

// Reads the entries of one interface's dictionary.
class fields {
 public:
  fields(state& module, PyObject* interface) : module_(module), dict_(interface) {
    if (!PyDict_Check(interface)) refuse_type("an array interface", "a dict", interface);
  }

  // Null if it is absent or None.
  ref optional(word key) const {
    ref value = dict_item(dict_, module_[key]);
    return value.get() == Py_None ? ref() : std::move(value);
  }

  ref required(word key) const {
    ref value = optional(key);
    if (!value) fail(failure::value, "the key '", text_of(module_[key]), "' is missing");
    return value;
  }

  std::ptrdiff_t version() const {
    return to_ssize(required(word::version).get(), "version", failure::value);
  }

  // A later CUDA interface may order streams in a way that devbuf would miss.
  std::ptrdiff_t known_version() const {
    const std::ptrdiff_t number = version();
    if (number < 0 || number > newest_interface_version) {
      fail(failure::value, "version ", number, " is unknown; devbuf reads 0 to ",
           newest_interface_version);
    }
    return number;
  }

  void read_layout(PyObject* object, view& array) const {
    if (optional(word::mask)) fail(failure::value, "a mask is not supported; pass the data alone");
    read_dimensions(required(word::shape).get(), "shape", array.shape);
    if (const ref strides = optional(word::strides)) {
      read_dimensions(strides.get(), "strides", array.strides);
      if (array.strides.empty() && !array.shape.empty()) {
        fail(failure::value, "strides is empty, but shape is ", tuple_text(array.shape));
      }
    }
    array.type = read_interface_dtype(module_, object, required(word::typestr).get(),
                                      optional(word::descr).get());
  }

 private:
  state& module_;
  PyObject* dict_;
};

bool is_pair_like(PyObject* data) noexcept { return PyTuple_Check(data) || PyList_Check(data); }

void read_pointer(const ref& data, view& array) {
  const ref pair = PyList_Check(data.get()) ? steal(PyList_AsTuple(data.get())) : data;
  if (!PyTuple_Check(pair.get()) || PyTuple_Size(pair.get()) != 2) {
    refuse_type("data", "a (pointer, read_only) pair", data.get());
  }
  PyObject* const pointer = PyTuple_GetItem(pair.get(), 0);
  array.data = pointer == Py_None ? 0 : to_address(pointer, "the pointer in data");
  array.readonly = is_true(PyTuple_GetItem(pair.get(), 1));
}

void read_exporter(PyObject* exporter, const ref& offset, imported& out) {
  Py_buffer& got = out.owner->buffer;
  if (PyObject_CheckBuffer(exporter) == 0) refuse_type("data", "a pair or a buffer", exporter);
  if (park_on_exit([&] { return PyObject_GetBuffer(exporter, &got, buffer_flags::simple); }) != 0) {
    got.obj = nullptr;
    throw python_error{};
  }
  const extent whole{address_of(got.buf), address_of(got.buf) + static_cast<std::size_t>(got.len)};
  out.array.data = whole.low + (offset ? to_size(offset.get(), "offset") : 0);
  out.array.readonly = got.readonly != 0;
  out.array.measure();
  if (out.array.nbytes != 0 && !whole.contains(out.array.span())) {
    fail(failure::value, "shape, strides and offset reach outside the ", got.len, " bytes of data");
  }
}

template <class Read>
auto naming(const char* protocol, Read read) {
  try {
    return read();
  } catch (error& problem) {
    problem.prefix(protocol);
    throw;
  }
}

}  // namespace

bool names_its_stream(state& module, PyObject* interface) {
  return naming(cuda_interface_name, [&] {
    const fields given(module, interface);
    return given.optional(word::stream) || given.known_version() >= newest_interface_version;
  });
}

std::optional<stream_handle> read_interface_stream(state& module, PyObject* interface) {
  return naming(cuda_interface_name, [&]() -> std::optional<stream_handle> {
    const ref number = fields(module, interface).optional(word::stream);
    if (!number) return {};
    const stream_handle handle = to_address(number.get(), "stream");
    if (handle == 0) fail(failure::value, "stream 0 is ambiguous, and must be 1, 2 or None");
    return check_handle(handle);
  });
}

bool says_readonly(state& module, PyObject* interface) {
  view array;
  naming(cuda_interface_name,
         [&] { read_pointer(fields(module, interface).required(word::data), array); });
  return array.readonly;
}

void import_cuda_interface(state& module, PyObject* object, const ref& interface, imported& out) {
  naming(cuda_interface_name, [&] {
    const fields given(module, interface.get());
    given.known_version();
    given.read_layout(object, out.array);
    read_pointer(given.required(word::data), out.array);
    out.array.kind = memory_kind::unknown_gpu;
    out.array.measure();
  });
  out.producer = read_interface_stream(module, interface.get());
  out.owner = held_export::make(object);
  out.query = {.by = producer_query::way::cuda_interface};
}

void import_host_interface(state& module, PyObject* object, const ref& interface, imported& out) {
  naming(host_interface_name, [&] {
    const fields given(module, interface.get());
    given.version();  // NumPy's specification asks that later ones be accepted
    given.read_layout(object, out.array);
    out.owner = held_export::make(object);
    out.owner->extra = interface;
    const ref data = given.optional(word::data);
    if (data && is_pair_like(data.get())) {
      read_pointer(data, out.array);
      out.array.measure();
    } else {
      read_exporter(data ? data.get() : object, given.optional(word::offset), out);
    }
  });
}

}  // namespace devbuf::python
