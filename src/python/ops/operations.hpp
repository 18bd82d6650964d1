// The operations that Buffer and Array also have as methods.
#pragma once

#include "python/binding/state.hpp"

namespace devbuf::python {

void fill(state& module, PyObject* dst, PyObject* value, PyObject* stream_argument);
void copy(state& module, PyObject* dst, PyObject* src, PyObject* cast_argument,
          PyObject* stream_argument);

// __dlpack__ and __dlpack_device__, in dlpack_export.cpp. An export can make a copy.
PyMethodDef dlpack_method() noexcept;
PyMethodDef dlpack_device_method() noexcept;

}  // namespace devbuf::python
