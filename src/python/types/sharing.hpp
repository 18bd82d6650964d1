// Shareable Buffers. devbuf/_sharing.py hands them to other processes, through these functions.
#pragma once

#include "python/objects/memory_object.hpp"

namespace devbuf::python {

// Fills in a new Buffer with the first `size` bytes of the memory.
void hold_shared(buffer_object& made, intrusive_ptr<shared_memory> memory, std::size_t size);

// For close(): revokes the tokens and handles that were made from this Buffer.
void stop_sharing(buffer_object& self);

ref share_buffer(buffer_object& self);
ref attach_buffer(class_state owner_class, PyObject* token);

}  // namespace devbuf::python
