// The parts of the Array class that its source files share.
#pragma once

#include "python/objects/memory_object.hpp"

namespace devbuf::python {

ref make_array(state& module, PyObject* object, bool ordered);

// An Array over the same memory, whose layout the caller then changes.
fresh<array_object> derive_array(memory_object& parent);

// Sets the strides, which None makes those of C order, and then measures the array.
void read_strides(view& array, PyObject* strides);

ref view_buffer(buffer_object& self, PyObject* type, PyObject* shape, PyObject* strides);
ref index_array(array_object& self, PyObject* key);

// These take the tuple of a call's arguments: several integers, or one sequence of them.
ref transpose_array(array_object& self, PyObject* arguments);
ref reshape_array(array_object& self, PyObject* arguments);
ref reversed_axes(array_object& self);

// Pickling. stored_type() and read_layout() also serve shared Arrays; `strides` may be None.
ref stored_type(const view& array);
void read_layout(view& array, PyObject* type, PyObject* shape, PyObject* strides);
ref reduce_array(array_object& self, PyObject* protocol);
ref load_array(class_state owner_class, PyObject* version, PyObject* header, PyObject* layout,
               PyObject* data);

}  // namespace devbuf::python
