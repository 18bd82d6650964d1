// Describes another library's object, by trying each protocol in turn. All of this needs the GIL.
#pragma once

#include "python/importer/import_caches.hpp"
#include "python/protocols/imported.hpp"

namespace devbuf::python {

[[gnu::always_inline]] inline void describe_bytes(PyObject* object, view& array) {
  array.set_bytes(address_of(PyBytes_AsString(object)), static_cast<std::size_t>(Py_SIZE(object)));
  array.readonly = array.immutable = true;
}

// Describes an object that is not a Buffer or an Array. Any Python code may run meanwhile.
void import_foreign(state& module, PyObject* object, imported& out);

}  // namespace devbuf::python
