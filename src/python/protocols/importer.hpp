// Describes another library's object, by trying each protocol in turn. All of this needs the GIL.
#pragma once

#include "python/protocols/imported.hpp"
#include "python/protocols/ndarray.hpp"
#include "python/protocols/tensors.hpp"
#include "python/protocols/type_cache.hpp"

namespace devbuf::python {

// What the module remembers from one import to the next. The GIL guards it.
struct import_caches {
  type_cache types;
  ndarray_reader ndarrays;
  negation_flag negation;
  storage_layout storages;
  ref torch_streams;  // a dict of PyTorch's stream objects for our lasting streams, by handle
};

[[gnu::always_inline]] inline void describe_bytes(PyObject* object, view& array) {
  array.set_bytes(address_of(PyBytes_AsString(object)), static_cast<std::size_t>(Py_SIZE(object)));
  array.readonly = array.immutable = true;
}

// Describes an object that is not a Buffer or an Array. It can run any Python code.
void import_foreign(state& module, PyObject* object, imported& out);

}  // namespace devbuf::python
