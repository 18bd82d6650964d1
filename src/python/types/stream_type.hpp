#pragma once

#include "python/objects/streams.hpp"

namespace devbuf::python {

// Stream.wrap. `spec` may be None.
ref wrap_stream(class_state owner_class, PyObject* object, PyObject* spec);

// The am_await slot of Stream and of Event.
PyObject* await_in_asyncio(PyObject* self) noexcept;

}  // namespace devbuf::python
