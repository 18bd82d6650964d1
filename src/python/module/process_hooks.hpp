// Sets every hook through which the core reaches the layers that it cannot include.
#pragma once

#include "python/binding/ref.hpp"

namespace devbuf::python {

// Tells the core about the back ends, the operating system and DEVBUF_TRACE. Call it first.
void connect_back_ends();

// Gives the background threads their way to take the GIL, and registers the handlers for fork and
// for exit.
void install_process_hooks(PyObject* module);

}  // namespace devbuf::python
