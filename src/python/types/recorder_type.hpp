// The Recorder class, which devbuf/_profile.py presents as a profile.
#pragma once

#include "python/binding/abi.hpp"

namespace devbuf::python {

void add_recorder_type(PyObject* module);

}  // namespace devbuf::python
