// The parts of the Buffer class that its source files share.
#pragma once

#include "python/objects/memory_object.hpp"

namespace devbuf::python {

// The ways to make a Buffer. `kind` may be None.
ref new_buffer(state& module, PyObject* nbytes, PyObject* device_spec, PyObject* kind,
               PyObject* stream_argument, PyObject* shareable, PyObject* can_suspend);
ref allocate_buffer(state& module, std::size_t size, PyObject* device_spec, PyObject* kind);
ref allocate_like(state& module, const view& model, PyObject* stream_argument);
ref wrap_buffer(class_state owner_class, PyObject* object);
ref pin_buffer(class_state owner_class, PyObject* object);
ref buffer_from_address(class_state owner_class, PyObject* pointer, PyObject* nbytes,
                        PyObject* owner_object);

// A Buffer over part of C-contiguous memory. The caller must then give it a hold on the memory.
fresh<buffer_object> buffer_over(state& module, const view& whole, std::size_t offset,
                                 std::size_t size);

// Files.
ref open_buffer(class_state owner_class, PyObject* file, PyObject* mode, PyObject* nbytes,
                PyObject* direct);
void flush_buffer(buffer_object& self);
ref file_path(memory_object& self);  // None unless it is in a file

// Giving the memory back for a while.
void suspend_buffer(buffer_object& self, PyObject* keep_bytes);
void resume_buffer(buffer_object& self);
bool is_suspended(buffer_object& self);

// Where managed memory's pages are.
void prefetch_buffer(buffer_object& self, PyObject* device_spec, PyObject* stream_argument);
void advise_buffer(buffer_object& self, PyObject* read_mostly, PyObject* preferred,
                   PyObject* huge_pages);

// Pickling. An Array's stored form has a Buffer's header and bytes, and so its version too.
inline constexpr int memory_pickle_version = 1;
ref pickled_header(memory_object& self);
ref pickled_bytes(memory_object& self, PyObject* protocol);
ref reduce_buffer(buffer_object& self, PyObject* protocol);
ref load_buffer(class_state owner_class, PyObject* version, PyObject* header, PyObject* data);

}  // namespace devbuf::python
