// What the importer remembers about other libraries' types, from one operand to the next.
#pragma once

#include "python/importer/type_cache.hpp"
#include "python/protocols/ndarray.hpp"
#include "python/torch/tensors.hpp"

namespace devbuf::python {

// The GIL guards the module's import_caches. On free-threaded Python each thread has its own.
struct import_caches {
  type_cache types;
  ndarray_reader ndarrays;
  storage_layout storages;
};

import_caches& this_threads_caches();

[[gnu::always_inline]] inline import_caches& caches_of(state& module) {
  return free_threaded ? this_threads_caches() : *module.imports;
}

}  // namespace devbuf::python
