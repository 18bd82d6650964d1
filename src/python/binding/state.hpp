// The module's state: its types, its interned strings and its cache of other libraries' types.
#pragma once

#include <array>
#include <cstdint>

#include "python/binding/ref.hpp"

namespace devbuf::python {

struct import_caches;

// The names of parameters and attributes, which are interned once so that lookups are quick.
// clang-format off
#define DEVBUF_WORDS(X)                                                                            \
  X(arrays) X(base) X(cast) X(completion_queue) X(copy) X(cuda_stream) X(data) X(descr) X(detach)  \
  X(device) X(direct) X(dl_device) X(dst) X(dst_index) X(dsts) X(dtype) X(event_or_stream)         \
  X(exact) X(facts) X(failures) X(file) X(fills) X(first) X(header) X(hold) X(huge_pages) X(is_conj) X(is_neg)   \
  X(iterable) X(keep) X(key) X(kind) X(later) X(layout) X(mask) X(max_version) X(mode) X(n)        \
  X(name) X(nbytes) X(obj) X(offset) X(ordered) X(owner) X(pieces) X(preferred) X(priority)        \
  X(progress) X(protocol) X(ptr) X(read_mostly) X(readonly) X(record_stream) X(resizable) X(shape) \
  X(shareable) X(spec) X(src) X(src_index) X(srcs) X(start) X(stop) X(stream) X(strides)           \
  X(suspendable) X(timing) X(token) X(traceback) X(type) X(typestr) X(untyped_storage) X(value)    \
  X(version) X(writing)
#define DEVBUF_DUNDERS(X)                                                                          \
  X(array_interface) X(cuda_array_interface) X(cuda_stream) X(dlpack) X(dlpack_c_exchange_api)     \
  X(dlpack_device)
// clang-format on

enum class word : std::uint8_t {
#define DEVBUF_WORD(name) name,
#define DEVBUF_DUNDER(name) dunder_##name,
  DEVBUF_WORDS(DEVBUF_WORD) DEVBUF_DUNDERS(DEVBUF_DUNDER) count
#undef DEVBUF_WORD
#undef DEVBUF_DUNDER
};

// Every class that the module makes.
enum class cls : std::uint8_t {
  buffer,
  array,
  stream,
  event,
  device,
  ssize_array,
  completion_queue,
  cursor,
  shared_memory,
  batch,
  recorder,
  cuda_error,
  out_of_memory_error,
  count
};

// Each import of the module has a state. `classes` and `words` do not change after the import.
struct state {
  std::array<ref, static_cast<std::size_t>(cls::count)> classes;
  std::array<ref, static_cast<std::size_t>(word::count)> words;
  ref torch_streams;                 // a dict of PyTorch's objects for our side streams, by handle
  import_caches* imports = nullptr;  // use caches_of()
  // devbuf._completions.wait_for, imported at the first await, under the guard of the Stream class.
  ref wait_for;

  PyObject* operator[](word which) const noexcept {
    return words[static_cast<std::size_t>(which)].get();
  }
  ref& operator[](cls which) noexcept { return classes[static_cast<std::size_t>(which)]; }
  PyTypeObject* type(cls which) noexcept {
    return reinterpret_cast<PyTypeObject*>((*this)[which].get());
  }
};

inline state& state_of(PyObject* module) noexcept {
  return *static_cast<state*>(PyModule_GetState(module));
}

}  // namespace devbuf::python
