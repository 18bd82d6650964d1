// The Batch class.
#pragma once

#include "python/binding/abi.hpp"

namespace devbuf::python {

void add_batch_type(PyObject* module);

}  // namespace devbuf::python
