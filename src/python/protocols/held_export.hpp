// What keeps another library's memory alive: its export, and not only its object.
#pragma once

#include "core/base/address.hpp"
#include "core/base/intrusive_list.hpp"
#include "python/binding/python_releases.hpp"
#include "python/binding/ref.hpp"
#include "python/protocols/dlpack_abi.hpp"

namespace devbuf::python {

// The part of a PyTorch storage that an import relies on, and where the storage records its bytes.
struct storage_watch {
  extent needed;  // from the storage's start to the end of the tensor; empty if nothing is watched
  // Null if this PyTorch's fields could not be found. The storage must then be asked, with the GIL.
  const std::uintptr_t* start = nullptr;
  const std::uintptr_t* size = nullptr;

  bool holds(extent storage) const noexcept {
    return storage.low == needed.low && storage.contains(needed);
  }

  // PyTorch may be changing the fields on another thread.
  extent storage_now() const noexcept {
    const address low = __atomic_load_n(start, __ATOMIC_RELAXED);
    return {low, low + __atomic_load_n(size, __ATOMIC_RELAXED)};
  }
};

// The Python references behind one imported array. Any thread may retain and release it, but its
// fields need the GIL. So after the last release dropping them is deferred.
class held_export final : public ref_counted,
                          public list_node<held_export>,
                          private deferred_release {
 public:
  // Needs the GIL. Spent ones are reused, so that the call path allocates nothing.
  static intrusive_ptr<held_export> make(PyObject* object = nullptr);

  // For the garbage collector, on behalf of the one Python object that owns this.
  int traverse(visitproc visit, void* arg) const;

  bool is_watched_tensor() const noexcept { return watch.needed.high != 0; }
  memory_state state_of_memory() const noexcept override;

  ref object;
  ref extra;  // what really owns the bytes: a tensor's storage, or a NumPy scalar's interface
  dlpack::versioned_tensor* versioned = nullptr;
  dlpack::legacy_tensor* legacy = nullptr;

  // Only for a PyTorch tensor. `watch` never changes once it is set, so any thread may read it.
  storage_watch watch;
  const dlpack::exchange_api* exchange = nullptr;  // tells its current stream; may be null
  // A plain tensor over the storage, made if `object` will not do for record_stream. The guard of
  // `object` covers it.
  ref stand_in;

  Py_buffer buffer{};

 private:
  void dispose() noexcept override { defer_python_release(*this); }
  void clean_up() noexcept override;
};

}  // namespace devbuf::python
