// The Stream class.
#pragma once

#include "python/objects/streams.hpp"

namespace devbuf::python {

// Stream.wrap. `spec` may be None.
ref wrap_stream(class_state owner_class, PyObject* object, PyObject* spec);

// For the am_await slot of both types.
PyObject* await_in_asyncio(PyObject* self) noexcept;

}  // namespace devbuf::python
