#pragma once

#include "python/protocols/imported.hpp"

namespace devbuf::python {

void import_buffer(PyObject* object, const type_hints& hints, imported& out);

}  // namespace devbuf::python
