// The C interface: a second front on the core, beside the Python one. devbuf.h has its contracts.
#pragma once

#include <devbuf/devbuf.h>

namespace devbuf::python {

struct state;

namespace c_api {

// Each import of the module has its own table, through which the C functions find their classes.
struct table : devbuf_api {
  state* module;
};

// Each of these fills in some of the table's entries.
void add_objects(devbuf_api& api) noexcept;
void add_memory(devbuf_api& api) noexcept;
void add_streams(devbuf_api& api) noexcept;
void add_operations(devbuf_api& api) noexcept;
void add_batches(devbuf_api& api) noexcept;
void add_files(devbuf_api& api) noexcept;

}  // namespace c_api

// Fills in `api`, which lives as long as the module, and publishes it as a capsule.
void add_c_api(PyObject* module, c_api::table& api);

}  // namespace devbuf::python
