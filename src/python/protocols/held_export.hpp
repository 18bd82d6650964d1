// What keeps another library's memory alive: its export, and not only its object.
#pragma once

#include "core/base/intrusive_list.hpp"
#include "core/base/memory_owner.hpp"
#include "python/binding/python_releases.hpp"
#include "python/binding/ref.hpp"
#include "python/protocols/dlpack_abi.hpp"
#include "python/protocols/tensor_fields.hpp"

namespace devbuf::python {

// The Python references behind one imported array. Any thread may retain and release it, but its
// fields need the GIL. So after the last release dropping them is deferred.
class held_export final : public typed_owner<owner_type::python_export>,
                          public list_node<held_export>,
                          private deferred_release {
 public:
  // Needs the GIL. Released objects are reused, so that the call path allocates nothing.
  static intrusive_ptr<held_export> make(PyObject* object = nullptr);

  // For the garbage collector, on behalf of the one Python object that owns this.
  int traverse(visitproc visit, void* arg) const;

  bool is_watched_tensor() const noexcept { return watch.needed.high != 0; }
  memory_state state_of_memory() const noexcept override;

  ref object;
  ref extra;  // what really owns the bytes: a tensor's storage, or a NumPy scalar's interface
  dlpack::versioned_tensor* versioned = nullptr;
  dlpack::legacy_tensor* legacy = nullptr;

  // Only for a PyTorch tensor. `watch` and `layout` are set once, so any thread may read them.
  storage_watch watch;
  tensor_layout layout;
  bool custom_tensor = false;                      // as in type_hints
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
