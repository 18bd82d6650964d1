// Buffers of kind "file".
#include "core/ops/held_memory.hpp"
#include "python/types/buffers.hpp"

namespace devbuf::python {
namespace {

file_mode read_mode(PyObject* mode) {
  if (mode == Py_None) return file_mode::read;
  if (!PyUnicode_Check(mode)) refuse_type("mode", "a str", mode);
  std::string name(text_of(mode));
  if (const std::size_t binary = name.find('b'); binary != std::string::npos) name.erase(binary, 1);
  if (name == "r") return file_mode::read;
  if (name == "r+") return file_mode::update;
  if (name == "w" || name == "w+") return file_mode::replace;
  if (name == "x" || name == "x+") return file_mode::create;
  fail(failure::value, "unknown mode '", text_of(mode), "'; use 'r', 'r+', 'w' or 'x'");
}

bool is_path(PyObject* file) {
  return PyUnicode_Check(file) || PyBytes_Check(file) || optional_attribute(file, "__fspath__");
}

std::string path_of(PyObject* file) {
  PyObject* encoded = nullptr;
  if (park_on_exit([&] { return PyUnicode_FSConverter(file, static_cast<void*>(&encoded)); }) == 0)
    throw python_error{};
  return PyBytes_AsString(steal(encoded).get());
}

// gzip.open() and its like give the descriptor of the compressed file. They and BytesIO are the
// buffered streams that have no raw file under them. A member of a tar file has no descriptor.
void check_not_decoded(PyObject* file) {
  const ref io = steal_from([] { return PyImport_ImportModule("io"); });
  ref inner = ref::borrow(file);
  for (const char* wrapped : {"stream", "buffer", "raw"}) {
    if (ref next = optional_attribute(inner.get(), wrapped)) inner = std::move(next);
  }
  const ref buffered = attribute(io.get(), "BufferedIOBase");
  const bool decodes =
      check(park_on_exit([&] { return PyObject_IsInstance(inner.get(), buffered.get()); })) != 0 &&
      !optional_attribute(inner.get(), "raw");
  if (decodes || !optional_attribute(inner.get(), "fileno")) {
    fail(failure::type, "a ", type_name(inner.get()),
         "'s bytes are not those of a plain file; read them into a Buffer with readinto()");
  }
}

void read_open_file(PyObject* file, file_options& how) {
  if (PyBool_Check(file) || !(PyLong_Check(file) || optional_attribute(file, "fileno")))
    refuse_type("file", "a path, a descriptor or an open file", file);
  if (!PyLong_Check(file)) check_not_decoded(file);
  if (const ref flush = optional_attribute(file, "flush")) call(flush.get());
  how.descriptor = check(park_on_exit([&] { return PyObject_AsFileDescriptor(file); }));
  const ref name = optional_attribute(file, "name");
  how.path =
      name && is_path(name.get()) ? path_of(name.get()) : concat("descriptor ", *how.descriptor);
}

}  // namespace

ref open_buffer(class_state owner_class, PyObject* file, PyObject* mode, PyObject* nbytes,
                PyObject* direct) {
  file_options how{.mode = read_mode(mode)};
  if (nbytes != Py_None) how.size = to_size(nbytes, "nbytes");
  if (direct != Py_None) how.policy = is_true(direct) ? caching::direct : caching::through_cache;
  if (is_path(file)) {
    how.path = path_of(file);
  } else {
    read_open_file(file, how);
  }
  fresh<buffer_object> made(owner_class.module);
  without_gil([&](cancel_token& stop) {
    how.stop = &stop;
    made->open(how);
  });
  return made;
}

ref file_path(memory_object& self) {
  self.check_open();
  return self.file() ? steal(PyUnicode_DecodeFSDefault(self.file()->path().c_str())) : none();
}

void flush_buffer(buffer_object& self) {
  self.check_open();
  if (!self.file()) return;
  // We copy the hold because another thread may close the Buffer while the GIL is released.
  const held_memory memory = self;  // NOLINT(performance-unnecessary-copy-initialization)
  without_gil([&](cancel_token& stop) { flush(memory, stop); });
}

}  // namespace devbuf::python
