// The Buffer class.
#pragma once

#include "python/memory_object.hpp"

namespace devbuf::python {

// The ways to make one. `kind` may be None.
ref allocate_buffer(state& module, PyObject* nbytes, PyObject* device_spec, PyObject* kind,
                    PyObject* stream_argument);
ref allocate_like(buffer_object& model, PyObject* stream_argument);
ref wrap_buffer(class_state owner_class, PyObject* object);
ref pin_buffer(class_state owner_class, PyObject* object);
ref buffer_from_address(class_state owner_class, PyObject* pointer, PyObject* nbytes,
                        PyObject* owner_object);

// Over memory that is described and kept already.
fresh<buffer_object> make_buffer(state& module, address start, std::size_t size, place where,
                                 int ordinal, shared<owner> keep);

void add_buffer_type(PyObject* module);

}  // namespace devbuf::python
