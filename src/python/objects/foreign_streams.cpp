// Finds the handle in another library's stream object.
#include "python/objects/streams.hpp"

namespace devbuf::python {
namespace {

stream_handle to_handle(PyObject* number) {
  return check_handle(to_address(number, "a stream handle"));
}

stream_handle read_protocol(const ref& found) {
  // An early form of __cuda_stream__ was an attribute, and not a method.
  const ref answer = PyTuple_Check(found.get()) ? found : call(found.get());
  if (!PyTuple_Check(answer.get()) || PyTuple_Size(answer.get()) != 2) {
    refuse_type("the result of __cuda_stream__", "a (version, handle) tuple", answer.get());
  }
  if (const auto version = to_ssize(PyTuple_GetItem(answer.get(), 0), "__cuda_stream__'s version");
      version != 0) {
    fail(failure::value, "__cuda_stream__ gave version ", version, ", and only 0 is known");
  }
  return to_handle(PyTuple_GetItem(answer.get(), 1));
}

stream_handle find_handle(state& module, PyObject* object) {
  if (const ref found = optional_attribute(object, module[word::dunder_cuda_stream])) {
    return read_protocol(found);
  }
  ref number = optional_attribute(object, module[word::cuda_stream]);
  if (!number) number = optional_attribute(object, "native_handle");
  // CuPy's memory and events have a `ptr` too, which the driver would crash on.
  if (!number && type_name(object).find("Stream") != std::string::npos) {
    number = optional_attribute(object, module[word::ptr]);
  }
  if (number) return to_handle(number.get());
  if (!PyIndex_Check(object)) {
    refuse_type("a stream", "a Stream, an object with __cuda_stream__, or a handle", object);
  }
  return to_handle(object);
}

// PyTorch's, CuPy's and cuda.core's ways of naming a stream's device.
int find_ordinal(state& module, PyObject* object) {
  ref number = optional_attribute(object, "device_index");
  if (!number) number = optional_attribute(object, "device_id");
  if (!number) {
    if (const ref where = optional_attribute(object, module[word::device])) {
      number = optional_attribute(where.get(), "device_id");
      if (!number) number = optional_attribute(where.get(), "index");
    }
  }
  if (!number || !PyLong_Check(number.get())) return cpu_ordinal;
  return static_cast<int>(std::clamp<std::ptrdiff_t>(to_ssize(number.get(), "a stream's device"),
                                                     cpu_ordinal, INT16_MAX));
}

}  // namespace

stream_choice read_foreign_stream(state& module, PyObject* object) {
  if (PyLong_Check(object)) return {nullptr, to_handle(object)};
  const stream_handle handle = find_handle(module, object);
  return {nullptr, handle, is_default(handle) ? find_ordinal(module, object) : cpu_ordinal};
}

}  // namespace devbuf::python
