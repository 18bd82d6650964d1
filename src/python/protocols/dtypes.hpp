// Element types, as other libraries spell them in Python.
#pragma once

#include "core/array/view.hpp"
#include "python/binding/state.hpp"

namespace devbuf::python {

// Sets the type and the rounding from a name, a type string, or NumPy's or PyTorch's dtype.
void read_dtype_argument(state& module, PyObject* object, view& array);

// The type in an array interface's typestr and descr (which may be null). Where those say only
// "void", the array's own dtype may still name a type such as bfloat16.
dtype read_interface_dtype(state& module, PyObject* array, PyObject* typestr, PyObject* descr);

// Whether `object` is a view such as a[["x", "z"]], whose gaps are other fields of its base.
bool hides_fields(state& module, PyObject* object);

}  // namespace devbuf::python
